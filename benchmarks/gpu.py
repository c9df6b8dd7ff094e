"""The work that a GPU is judged on. It is meant for random weights: no reply need make sense."""

import random
from dataclasses import dataclass
from statistics import median

from benchmarks.peers.base import Ask, Peer
from benchmarks.rates import decoding, prefilling, throughput
from benchmarks.results import Reading, Readings, reading
from benchmarks.texts import Ruler, Texts, message

TEMPERATURE = 0.2  # Random weights then keep to the words that their tokenizer knows.
REPLY = 128
TURNS = 12


@dataclass
class Words:
    """Texts of any length, of which no two begin alike."""

    texts: Texts
    ruler: Ruler

    def __post_init__(self) -> None:
        self._random, self._words = random.Random(0), self.texts.system.split()

    def __call__(self, tokens: int) -> str:
        return self.ruler.cut(" ".join(self._random.choices(self._words, k=tokens)), tokens)

    def ask(self, tokens: int, reply: int, temperature: float = 0, top_p: float = 1) -> Ask:
        return Ask(
            [message("system", self(tokens)), message("user", "Go.")], reply, temperature, top_p
        )


def one_stream(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    words = Words(texts, ruler)
    peer.one(words.ask(512, 16, TEMPERATURE, 0.9))  # What CUDA compiles once on a machine.
    return {
        "greedy": decoding(peer.one(words.ask(512, REPLY))),
        "top-p": decoding(peer.one(words.ask(512, REPLY, TEMPERATURE, 0.9))),
        "cold prefill": prefilling(peer.one(words.ask(4096, 1))),
        "first token of a turn": _turns(peer, words),
    }


def _turns(peer: Peer, words: Words) -> Reading:
    """Each turn adds a number of tokens that none before it did."""
    history, answers = [message("system", words(4000))], []
    for count in [1, *random.Random(1).sample(range(30, 150), TURNS)]:
        history.append(message("user", words(count)))
        answers.append(peer.one(Ask(list(history), 1)))
        history.append(message("assistant", "Yes."))
    return reading(median(answer.first for answer in answers[1:]), "s", *answers[1:])


def speculating(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    """A sampled reply of random weights cannot be guessed, so this shows what trying costs."""
    return {"sampled": decoding(peer.one(Words(texts, ruler).ask(512, REPLY, TEMPERATURE)))}


def streams(peer: Peer, texts: Texts, ruler: Ruler, *, reply: int = REPLY) -> Readings:
    words, readings = Words(texts, ruler), {}
    for count in (8, 32):
        for _ in range(2):  # The second is of a process that has met this size of batch.
            asks = [words.ask(8, reply) for _ in range(count)]
            readings[f"{count} streams"] = throughput(peer, asks)
    return readings


def branches(peer: Peer, texts: Texts, ruler: Ruler, *, prefix: int = 8000) -> Readings:
    shared = message("system", Words(texts, ruler)(prefix))
    idle = peer.peak_memory()
    peer.one(Ask([shared, message("user", "Go.")], 1))
    asks = [Ask([shared, message("user", question)], 64) for question in texts.questions[:8]]
    readings = {"8 branches": throughput(peer, asks)}
    if idle and (peak := peer.peak_memory()):
        readings["memory beyond the weights"] = reading((peak - idle) / 1e6, "MB")
    return readings
