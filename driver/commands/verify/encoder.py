"""The checks of a model that embeds or reranks. Each text gives a row: a vector, or one score."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mlx_driver.commands.verify.outcome import Skip, require, require_refusal
from mlx_driver.commands.verify.subject import Subject

Rows = list[list[float]]
# How far a row may move, as a share of its length. Some GPUs multiply float32 with 10 bits.
WIDE_MARGIN, NARROW_MARGIN = 0.002, 0.05
_QUERY = "Why is the sky blue?"
_TEXTS = [
    "Air scatters blue light more than red.",
    "def reverse(items):\n    return items[::-1]\n",
    "The naïve otter counts 雪 and 🎉 all day.",
    "No.",
    " ".join(f"Crate {n} holds {n * 7 % 23} pears." for n in range(1, 41)),
]


class Encoder:
    def __init__(self, subject: Subject, tolerance: float) -> None:
        self._subject, self._embeds = subject, "embed" in subject.methods
        self._margin = NARROW_MARGIN if tolerance else WIDE_MARGIN
        self._cold: Rows = []

    @property
    def checks(self) -> dict[str, Callable[[], str]]:
        names = "methods", "text stays text", "overflow", "cold", "batched", "dimensions"
        return {name: getattr(self, name.replace(" ", "_")) for name in names}

    @property
    def baseline(self) -> Rows:
        if not self._cold:
            raise Skip("there is no cold run to compare with")
        return self._cold

    def _rows(self, texts: list[str], truncate: bool = True, **fields: Any) -> Rows:
        ask = self._subject.driver.result
        if self._embeds:
            return list(ask("embed", input=texts, truncate=truncate, **fields)["embeddings"])
        result = ask("rerank", query=_QUERY, documents=texts, truncate=truncate)
        return [[score] for score in result["scores"]]

    def compare(self, expected: Rows, actual: Rows) -> str:
        require(list(map(len, actual)) == list(map(len, expected)), "the results have other sizes")
        # A score may be near 0, and logits do not get more exact as they get smaller.
        least = 0 if self._embeds else 5
        pairs = zip(expected, actual, strict=True)
        worst = max(math.dist(a, b) / max(math.hypot(*a), least, 1e-9) for a, b in pairs)
        require(worst <= self._margin, f"a result moved by {worst:.2%} of its size")
        return f"{len(actual)} results equal to within {worst:.1e}"

    def methods(self) -> str:
        require_refusal("unsupported", "generate", lambda: self._subject.driver.model.complete("a"))
        return f"has {'embed' if self._embeds else 'rerank'}, and refuses generate"

    def text_stays_text(self) -> str:
        subject = self._subject
        vocabulary = subject.vocabulary
        special = {text for text, token in vocabulary.added_tokens.items() if token.special}
        # Ordinary text needs the unknown token, and any character that serves as padding.
        special = {
            x for x in special if len(x) > 1 and x != vocabulary.named_tokens.get("unk_token")
        }
        ids = set(map(vocabulary.tokenizer.token_to_id, special))
        frame, spelled = (
            [token for token in subject.tokenize(text=text) if token in ids]
            for text in ("a", " ".join(sorted(special)))
        )
        require(spelled == frame, "a text that spells special tokens gave their ids")
        return f"{len(special)} special tokens stay text"

    def overflow(self) -> str:
        length = self._subject.length
        texts = ["a", "a b " * length]
        said = require_refusal("context_overflow", "a long text", lambda: self._rows(texts, False))
        require("[1]" in said, f"the error does not name the text: {said}")
        return f"refuses a text of more than {length} tokens, and names it"

    def cold(self) -> str:
        rows = [self._rows([text])[0] for text in _TEXTS]
        require(len(set(map(tuple, rows))) == len(rows), "different texts gave the same result")
        self._cold = rows
        return f"{len(rows)} texts, one at a time, give finite results that differ"

    def batched(self) -> str:
        expected, stats = self.baseline, self._subject.driver.model.stats
        before = stats().steps
        with ThreadPoolExecutor(2) as pool:
            forwards, backwards = pool.map(self._rows, (_TEXTS, _TEXTS[::-1]))
        require(stats().steps - before < 2 * len(_TEXTS), "the texts shared no pass")
        return self.compare(expected * 2, forwards + backwards[::-1])

    def dimensions(self) -> str:
        if not self._embeds:
            raise Skip("a reranker gives no vectors")
        half = (len(self.baseline[0]) + 1) // 2
        cut = self._rows(_TEXTS, dimensions=half)
        self.compare([_unit(row[:half]) for row in self.baseline], list(map(_unit, cut)))
        return f"{half} dimensions are the start of the whole vector"


def _unit(row: list[float]) -> list[float]:
    length = math.hypot(*row) or 1
    return [x / length for x in row]
