"""Requests that mlx-vlm's own generator serves, one at a time, between the engine's steps.

Its drafters need the target's hidden states, and the images of an architecture that is not in
families.py need whatever that model's code does. Neither reads or fills the prompt caches.
"""

from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.speculative import eagle3
from mlx_vlm.speculative.drafters import load_drafter

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.engine.sampling import Sampler
from mlx_driver.backends.engine.sequence import Row
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.model.loading import finish_loading
from mlx_driver.backends.model.mlx_vlm import on_device
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.model.vision.media import Images
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as
from mlx_driver.utils.protocol.events import Progress, error_event
from mlx_driver.utils.settings import Settings

# This shortcut verifies a draft against the drafter's small vocabulary only, which changes replies.
eagle3._eagle3_verify_target_hot = lambda *arguments: None


class Assistant(NamedTuple):
    """One of mlx-vlm's drafters. The fields are `generate_step`'s arguments."""

    draft_model: nn.Module
    draft_kind: str
    draft_block_size: int | None

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: Settings) -> "Assistant":
        with failing_as(f"cannot load --drafter {settings.drafter}"):
            model, kind = load_drafter(
                str(checkpoint.folder), trust_remote_code=settings.trust_remote_code
            )
        assert isinstance(model, nn.Module)
        finish_loading(model, checkpoint, replace(settings, adapter=None))
        # A block counts the token that is known already. With no more, mlx-vlm ends the reply.
        return cls(model, kind, settings.draft_block_size and max(settings.draft_block_size, 2))

    def counts(self) -> Any:
        """Rounds, drafted tokens and accepted tokens so far."""
        names = (f"speculative_total_{name}" for name in ("rounds", "drafted", "accepted"))
        return np.array([getattr(self.draft_model, name, 0) for name in names], np.int64)

    def honours(self, job: Job, sampler: Sampler) -> bool:
        """Whether the reply would be just what the engine's own loop gives."""
        options = job.options
        only_greedy = self.draft_kind == "eagle3" or getattr(
            self.draft_model, "requires_greedy_sampling", False
        )
        return (
            options.speculate
            and options.logprobs is None
            and not (job.constraint or options.logit_bias or sampler.reads_history)
            and (sampler.greedy or not only_greedy)
        )


class _Draws:
    """The engine's sampler in mlx-vlm's shape, so that a seed means the same in both loops."""

    def __init__(self, sampler: Sampler, ops: Ops) -> None:
        self._sampler = sampler
        self._ops = ops

    def __call__(self, logits: mx.array) -> mx.array:
        """For drafts, whose positions mlx-vlm does not always give."""
        return mx.argmax(logits, axis=-1)

    def sample_target(self, logits: mx.array, row_ids: list[int], positions: list[int]) -> mx.array:
        rows = self._ops.logits(logits)
        draws = [self._sampler.draw(rows[n : n + 1], 0, at) for n, at in enumerate(positions)]
        return mx.array([draw.item() for draw in draws])

    sample_proposal = sample_target


class _Cancelled(Exception):
    pass


class Alone:
    def __init__(self, model: nn.Module, runner: Runner, assistant: Assistant | None) -> None:
        self._model = model
        self._runner = runner
        self._assistant = assistant
        self._queue: deque[tuple[Task, Generator[None]]] = deque()
        if assistant:
            with failing_as("--drafter does not fit this model"):
                list(self._generate([1, 2], {}, max_tokens=3, **assistant._asdict()))

    def __len__(self) -> int:
        return len(self._queue)

    def takes(self, task: Task) -> bool:
        job, assistant = task.job, self._assistant
        single = task.width == 1 and not job.target
        drafts = single and assistant is not None and assistant.honours(job, task.sampler)
        if isinstance(job.media, Images) and not job.media.pieces:
            if not single:
                message = "this architecture has no cache_prefill, n or num_beams with images"
                raise DriverError(f"images: {message}", "unsupported")
        elif not drafts or job.source or self._queue:  # The engine's batch and caches gain more.
            return False
        self._queue.append((task, self._serve(task, assistant if drafts else None)))
        return True

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        due = [
            (task, steps)
            for n, (task, steps) in enumerate(self._queue)
            if task.job.reply.cancelled or not (n or task.job.reply.blocked())
        ]
        for task, steps in due:
            try:
                next(steps)
                continue
            except StopIteration:
                task.job.reply.send(task.finished())
            except Exception as error:
                task.job.reply.send(error_event(error))
            self._queue.remove((task, steps))
        return bool(due)

    def _serve(self, task: Task, assistant: Assistant | None) -> Generator[None]:
        job = task.job
        task.start(self._runner.new_state())
        task.cache_loaded = False if job.source else None
        task.ended = [sequence] = list(task.sequences)
        steps = self._drafted(task, assistant) if assistant else self._plain(task)
        with closing(steps), suppress(_Cancelled):
            while not (sequence.finish_reason or job.reply.cancelled):
                next(steps)
                if not sequence.finish_reason:
                    yield
        sequence.finish(sequence.finish_reason or "cancelled")

    def _plain(self, task: Task) -> Generator[None]:
        """The task chooses every token from the raw logits, so every option holds."""
        sequence, fed = task.sequences[0], len(task.job.prompt)

        def choose(_: mx.array, logits: mx.array) -> mx.array:
            nonlocal fed
            if fed == len(sequence.tokens) and not sequence.finish_reason:  # Else one was forced.
                own = self._runner.ops.logits(logits)
                task.choose([Row(sequence, 1, reads_prompt=not sequence.position, logits=own)])
            fed = min(fed + 1, len(sequence.tokens))
            return logits

        steps = self._start(
            task.job,
            logits_processors=[choose],
            sampler=lambda _: mx.array([sequence.tokens[fed - 1]]),
        )
        with closing(steps):
            for _ in steps:
                yield

    def _drafted(self, task: Task, assistant: Assistant) -> Generator[None]:
        job, sequence, ops = task.job, task.sequences[0], self._runner.ops
        before = assistant.counts()

        def after_chunk(done: int, _: list[Any]) -> None:
            job.reply.send(Progress("prefill", done, len(job.prompt)))
            if job.reply.cancelled:
                raise _Cancelled

        steps = self._start(
            job,
            sampler=None if task.sampler.greedy else _Draws(task.sampler, ops),
            prompt_cache_checkpoint=after_chunk,
            prompt_cache_checkpoint_lengths=range(0, len(job.prompt), ops.prefill_chunk),
            **assistant._asdict(),
        )
        with closing(steps):
            for token, _ in steps:
                task.choose([Row(sequence, 1, draws=np.array([token]))])
                counts = (assistant.counts() - before).tolist()
                task.decode_steps, task.draft_tokens, task.accepted_tokens = counts
                yield

    def _start(self, job: Job, **options: Any) -> Generator[Any]:
        inputs = on_device(job.media.whole()) if isinstance(job.media, Images) else {}
        return self._generate(job.prompt, inputs, max_tokens=job.options.max_tokens, **options)

    def _generate(self, ids: list[int], inputs: dict[str, Any], **options: Any) -> Generator[Any]:
        inputs.pop("input_ids", None)
        pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
        steps: Generator[Any] = generate_step(
            mx.array([ids]), self._model, pixels, mask, temperature=0, **inputs, **options
        )
        return steps
