"""`score`: how likely each of some continuations is after one prompt.

Each continuation is a job, so the prefix cache shares the prompt as it does between any requests.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from mlx_driver.backends.engine.job import Job, Scoring
from mlx_driver.handlers import prompts
from mlx_driver.handlers.prompts import Prompt
from mlx_driver.handlers.session import Language, Session
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.errors import ContextOverflow, DriverError
from mlx_driver.utils.protocol.events import Error, Event, Finished, Progress, Reply, Result
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import Render, Score
from mlx_driver.utils.protocol.results import ContinuationScore, ScoreResult

AT_ONCE = 32  # Jobs of one request. Each holds a copy of the prompt.
TAIL = 256  # Characters of the prompt, far more than a continuation's tokens can reach back.


class _Continuation(NamedTuple):
    kept: int  # How many of the prompt's tokens it follows.
    ids: list[int]


def handle(session: Session, request: Score, reply: Reply) -> None:
    language = session.language
    enforce("texts", len(request.continuations), "continuations")
    text, prompt = _prompt(language, request)
    # Those that differ only in their last token need the same logits.
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    for index, given in enumerate(request.continuations):
        stop_if_cancelled()
        if isinstance(given, str) and request.messages:
            given = language.prompter.escape(given)
        kept, ids = _checked(language, text, prompt, given, f"continuations[{index}]")
        if ids:
            groups[kept, *ids[:-1]].append((index, ids[-1]))
    scores = [ContinuationScore(0.0, 0, True)] * len(request.continuations)

    def record(members: list[tuple[int, int]], event: Finished) -> None:
        entries = [entry for entry in event.prompt_logprobs or () if entry]
        shared, endings = entries[: -len(members)], entries[-len(members) :]
        for (index, _), ending in zip(members, endings, strict=True):
            own = [*shared, ending]
            greedy = all(entry.logprob >= entry.top[0].logprob for entry in own)
            scores[index] = ContinuationScore(sum(x.logprob for x in own), len(own), greedy)

    def jobs() -> Iterator[Job]:
        for (kept, *ids), members in groups.items():
            yield Job(
                prompt.ids[:kept] + ids,
                _Part(batch, partial(record, members)),
                language.decode,
                marks=prompt.marks,
                media=prompt.media,
                scoring=Scoring(kept, 1, [token for _, token in members]),
            )

    batch = _Batch(reply, jobs(), session.inbox.put, Result(ScoreResult(scores)), len(prompt.ids))
    batch.refill()


def _prompt(language: Language, request: Score) -> tuple[str | None, Prompt]:
    """The prompt's text, unless it was given as ids, and its tokens."""
    if request.messages and request.prompt is None:
        fields = {name: getattr(request, name) for name in Render.__struct_fields__}
        fitted = prompts.fit(language, Render(**fields), for_reply=True)
        return fitted.text, fitted.prompt
    if request.messages or request.prompt is None:
        raise DriverError("score takes either prompt or messages")
    text = request.prompt if isinstance(request.prompt, str) else None
    return text, prompts.encode(language, request, request.prompt)


def _checked(
    language: Language, text: str | None, prompt: Prompt, given: str | list[int], subject: str
) -> _Continuation:
    context, width = language.checkpoint.context_length, language.checkpoint.vocab_size
    try:
        found = (
            _tokenized(language, text, prompt, given)
            if isinstance(given, str)
            else _Continuation(len(prompt.ids), given)
        )
        if (total := found.kept + len(found.ids)) > context:
            raise ContextOverflow(total, context)
    except ContextOverflow as error:
        raise error.naming(f"{subject}, with the prompt,") from None
    if found.ids and not 0 <= min(found.ids) <= max(found.ids) < width:
        raise DriverError(f"{subject}: token ids must be from 0 to {width - 1}")
    return found


def _tokenized(language: Language, text: str | None, prompt: Prompt, given: str) -> _Continuation:
    """Tokenized as the model would meet it, so its first token may take in the prompt's last."""
    encode = partial(language.prompter.encode, limit=language.checkpoint.context_length)
    if text is not None:
        alone, joined = encode(text[-TAIL:]), encode(text[-TAIL:] + given)
        pairs = enumerate(zip(alone, joined, strict=False))
        agreed = next((at for at, (a, b) in pairs if a != b), min(len(alone), len(joined)))
        kept = len(prompt.ids) - len(alone) + agreed
        if agreed and kept > 0 and prompt.ids[kept - 1 :] == alone[agreed - 1 :]:
            return _Continuation(kept, joined[agreed:])
    # After a line break it gets neither a BOS nor the space that some tokenizers add at the start.
    before, after = encode("\n"), encode("\n" + given)
    if after[: len(before)] != before:
        before, after = encode(""), encode(given)
    return _Continuation(len(prompt.ids), after[len(before) :])


class _Batch:
    """Submits a request's jobs a few at a time, and ends its reply after the last."""

    def __init__(
        self,
        reply: Reply,
        jobs: Iterator[Job],
        submit: Callable[[Job], None],
        result: Result,
        prompt_tokens: int,
    ) -> None:
        self.reply, self.ended = reply, False
        self._jobs, self._submit = jobs, submit
        self._result, self._total = result, prompt_tokens
        self._lock = threading.Lock()
        self._open = self._done = 0

    def take(self, event: Event, record: Callable[[Finished], None]) -> None:
        if self.ended:
            return
        if isinstance(event, Progress) and (done := min(event.done, self._total)) > self._done:
            self._done = done
            self.reply.send(Progress(event.stage, done, self._total))
        elif isinstance(event, Finished) and event.finish_reason != "cancelled":
            record(event)
            self.refill(finished=1)
        elif isinstance(event, Finished | Error):
            self.ended = True
            self.reply.send(event)

    def refill(self, finished: int = 0) -> None:
        with self._lock:
            self._open -= finished
            while self._open < AT_ONCE and (job := next(self._jobs, None)):
                self._open += 1
                self._submit(job)
            if not self._open:
                self.reply.send(self._result)


class _Part:
    """The listener of one job of a batch. A job that fails cancels the others."""

    def __init__(self, batch: _Batch, record: Callable[[Finished], None]) -> None:
        self._batch, self._record = batch, record
        self.blocked = batch.reply.blocked

    @property
    def cancelled(self) -> bool:
        return self._batch.ended or self._batch.reply.cancelled

    def send(self, event: Event) -> None:
        self._batch.take(event, self._record)
