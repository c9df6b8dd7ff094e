"""A reply's tokens as text: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_CHARACTER = 4  # The most tokens that one character can be spread over.


class Decoder:
    """Decodes tokens as they read in the middle of a text, where a leading space is kept."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._skip = len(tokenizer.decode(self._anchor, skip_special_tokens=False))

    def __call__(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode([*self._anchor, *tokens], skip_special_tokens=False)
        return text[self._skip :]

    def tokens_for(self, text: str) -> list[int]:
        """Tokens that continue a text with `text`, or none. For drafts, which are only guesses."""
        ids: list[int] = self._tokenizer.encode("\n" + text, add_special_tokens=False).ids
        return next((ids[n:] for n in (1, 2) if self(ids[n:]) == text), [])


class TextStream:
    """Its fields are immutable, so `copy.copy` forks it."""

    def __init__(self, decode: Decoder, stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._partial: tuple[int, ...] = ()  # Tokens that end inside a character.
        self._held = ""  # Text that may be the start of a stop string.
        self.stopped_by: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int) -> str:
        """The text that `token` makes certain."""
        self._partial += (token,)
        text = self._decode(self._partial)
        if text.endswith("\ufffd") and not any(stop in self._held + text for stop in self._stops):
            # A run of bytes that never make a character must still stream, at a flat cost.
            head, tail = self._partial[:-_CHARACTER], self._partial[-_CHARACTER:]
            if len(head) < _CHARACTER or (done := self._decode(head)) + self._decode(tail) != text:
                return ""
            text, self._partial = done, tail
        else:
            self._partial = ()
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            cut, self.stopped_by = min(found)
            self._held, self._partial = "", ()
        else:
            cut = min((_overlap(text, stop) for stop in self._stops), default=len(text))
            self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, once the reply has ended."""
        return self._held + self._decode(self._partial)


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that starts `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
