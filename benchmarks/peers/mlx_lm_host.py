"""Stock mlx-lm, as a careful user would call it: MODEL SCRATCH [--uncached | --batched]."""

import copy
import json
import sys
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models import cache as caches
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from benchmarks.peers.base import Answer, Ask
from benchmarks.peers.hosting import serve, timed


@dataclass
class Memory:
    tokens: list[int]
    cache: list[Any]


class Host:
    def __init__(self, model: str, saved: Path, cached: bool) -> None:
        self._model, self._tokenizer, *_ = mlx_lm.load(model)
        self._saved = saved
        self._cached = cached
        self._memory = Memory([], [])
        mx.random.seed(1)

    def answer(self, asks: list[Ask]) -> list[Answer]:
        start = perf_counter()
        if not self._memory.tokens and self._saved.exists():
            cache, metadata = caches.load_prompt_cache(str(self._saved), return_metadata=True)
            self._memory = Memory(json.loads(metadata["tokens"]), cache)
        # Side requests take turns on a copy, so the main conversation keeps its cache.
        memory = self._memory if len(asks) == 1 else copy.deepcopy(self._memory)
        answers = []
        for ask in asks:
            prompt = self._prompt(ask)
            if ask.beams > 1:
                answers.append(self._search(ask, prompt, start))
            else:
                answers.append(self._generate(ask, prompt, start, memory))
        return answers

    def batch(self, asks: list[Ask]) -> list[Answer]:
        start = perf_counter()
        prompts = [self._prompt(ask) for ask in asks]
        limits = [ask.max_tokens for ask in asks]
        done = mlx_lm.batch_generate(self._model, self._tokenizer, prompts, max_tokens=limits)
        seconds, each = perf_counter() - start, done.stats.generation_tokens // len(asks)
        return [
            Answer(text, seconds, seconds, len(prompt), 0, each)
            for text, prompt in zip(done.texts, prompts, strict=True)
        ]

    def save(self) -> None:
        if self._cached and self._memory.tokens:
            metadata = {"tokens": json.dumps(self._memory.tokens)}
            caches.save_prompt_cache(str(self._saved), self._memory.cache, metadata)

    def _prompt(self, ask: Ask) -> list[int]:
        return list(self._tokenizer.apply_chat_template(ask.messages, add_generation_prompt=True))

    def _generate(self, ask: Ask, prompt: list[int], start: float, memory: Memory) -> Answer:
        kept = len(commonprefix([memory.tokens, prompt[:-1]]))  # noqa: RUF071
        if self._cached and kept and caches.can_trim_prompt_cache(memory.cache):
            caches.trim_prompt_cache(memory.cache, memory.cache[0].offset - kept)
        else:
            kept, memory.cache = 0, caches.make_prompt_cache(self._model)
        stream = mlx_lm.stream_generate(
            self._model,
            self._tokenizer,
            prompt[kept:],
            max_tokens=ask.max_tokens,
            sampler=make_sampler(ask.temperature, ask.top_p),
            logits_processors=make_logits_processors(ask.logit_bias),
            prompt_cache=memory.cache,
        )
        steps, first, last = timed(start, stream)
        memory.tokens = prompt + [step.token for step in steps]
        text = "".join(step.text for step in steps)
        return Answer(text, first, last, len(prompt), kept, len(steps))

    def _search(self, ask: Ask, prompt: list[int], start: float) -> Answer:
        """Beam search with no cache: each step runs all beams from their start, as one batch."""
        beams, scores = mx.array([prompt]), mx.zeros(1)
        for _ in range(ask.max_tokens):
            logits = self._model(beams)[:, -1].astype(mx.float32)
            totals = (scores[:, None] + logits - mx.logsumexp(logits, -1, keepdims=True)).flatten()
            best = mx.argpartition(-totals, ask.beams)[: ask.beams]
            parents, tokens = best // logits.shape[1], best % logits.shape[1]
            beams, scores = mx.concatenate([beams[parents], tokens[:, None]], 1), totals[best]
            mx.eval(beams, scores)
        text = self._tokenizer.decode(beams[mx.argmax(scores), len(prompt) :].tolist())
        seconds = perf_counter() - start
        return Answer(text, seconds, seconds, len(prompt), 0, ask.max_tokens)


if __name__ == "__main__":
    host = Host(sys.argv[1], Path(sys.argv[2], "cache.safetensors"), "--uncached" not in sys.argv)
    serve(host.batch if "--batched" in sys.argv else host.answer)
    host.save()
