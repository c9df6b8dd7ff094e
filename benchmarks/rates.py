"""Tokens a second, from a peer's answers."""

from benchmarks.peers.base import Answer, Failure
from benchmarks.results import Reading, reading


def decoding(*answers: Answer) -> Reading:
    tokens = sum(answer.generated - 1 for answer in answers)
    seconds = sum(answer.last - answer.first for answer in answers)
    if tokens < 4 or not seconds:
        raise Failure("the reply was too short to time")
    return reading(tokens / seconds, "tok/s", *answers)


def prefilling(answer: Answer) -> Reading:
    return reading((answer.prompt_tokens - answer.cached_tokens) / answer.first, "tok/s", answer)
