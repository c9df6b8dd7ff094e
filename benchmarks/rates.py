"""Tokens a second, from a peer's answers."""

from time import perf_counter

from benchmarks.peers.base import Answer, Ask, Failure, Peer
from benchmarks.results import Reading, reading


def decoding(*answers: Answer) -> Reading:
    tokens = sum(answer.generated - 1 for answer in answers)
    seconds = sum(answer.last - answer.first for answer in answers)
    if tokens < 4 or not seconds:
        raise Failure("the reply was too short to time")
    return reading(tokens / seconds, "tok/s", *answers)


def prefilling(answer: Answer) -> Reading:
    return reading((answer.prompt_tokens - answer.cached_tokens) / answer.first, "tok/s", answer)


def throughput(peer: Peer, asks: list[Ask]) -> Reading:
    """Of requests that are sent at once."""
    start = perf_counter()
    answers = peer.ask(asks)
    rate = sum(answer.generated for answer in answers) / (perf_counter() - start)
    return reading(rate, "tok/s", *answers)
