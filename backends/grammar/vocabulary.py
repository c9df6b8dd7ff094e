"""The model's tokens as llguidance sees them: text as bytes, control tokens only by id."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from mlx_driver.utils.chat.encoder import token_ids
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.user_cache import remembered

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = NDArray[np.bool_]


class Vocabulary:
    """Also serves as the tokenizer that llguidance's TokenizerWrapper expects."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: frozenset[int], width: int, controls: dict[str, int]
    ) -> None:
        import llguidance

        self.width = width
        self.eos_ids = sorted(token for token in eos_ids if token < width)
        self.controls = {text: i for text, i in controls.items() if i < width}
        self._tokenizer = tokenizer
        key = xxhash.xxh3_128(f"{llguidance.__version__} {width} {tokenizer.to_str()}".encode())
        saved = remembered("vocabularies", key.hexdigest(), self._spellings)
        # The grammar ends on an id of its own, so it never matters how many the model has.
        self.eos_token_id = width
        self.tokens = [*msgspec.msgpack.decode(saved, type=list[bytes]), b"<end>"]
        self.is_text: Mask = np.fromiter(map(bool, self.tokens), np.bool_, width)
        self.is_text[[*self.controls.values(), *self.eos_ids]] = False
        self.special_token_ids = [*np.flatnonzero(~self.is_text).tolist(), width]
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._reaching: dict[tuple[bytes, int, int], list[int]] = {}

    @cached_property
    def guidance(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self))

    @cached_property
    def _reader(self) -> "LLTokenizer":
        """llguidance's own reading of the tokenizer, which is slow to build and seldom needed."""
        from llguidance import LLTokenizer

        size = max(self.width, self._tokenizer.get_vocab_size())
        try:  # Any end token will do here: it only reads the tokenizer's bytes and merges.
            return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=0, slices=[])
        except ValueError as error:
            reason = str(error).partition("\n")[0]
            message = f"this model's tokenizer cannot be constrained: {reason}"
            raise DriverError(message, "unsupported") from error

    def _spellings(self) -> bytes:
        # Ids past the tokenizer's are padding. No text holds byte 0xFF, which decodes to nothing.
        known, decode = self._tokenizer.id_to_token, self._reader.decode_bytes
        return msgspec.msgpack.encode([decode([i]) if known(i) else b"" for i in range(self.width)])

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, with no control token among them."""
        # The tokenizer finds control tokens in any text, and may put a space before it. The reader
        # adds no space, but its normaliser too may change the text.
        if self._reads_as(tokens := token_ids(self._tokenizer, text.decode()), text):
            return tokens
        if self._reads_as(tokens := self._reader.tokenize_bytes(text), text):
            return tokens
        return self._reader.greedy_tokenize(text.decode())

    def _reads_as(self, tokens: list[int], text: bytes) -> bool:
        plain = all(token < self.width and self.is_text[token] for token in tokens)
        return plain and b"".join(self.tokens[token] for token in tokens) == text

    def pieces(self, markup: str) -> list[str | int]:
        """`markup` as runs of text and the ids of its control tokens."""
        return [self.controls.get(run, run) for run in self._control.split(markup) if run]

    def spell(self, markup: str) -> list[int]:
        runs = ([p] if isinstance(p, int) else self(p.encode()) for p in self.pieces(markup))
        return [token for run in runs for token in run]

    def reaching(self, marker: bytes, written: int, beyond: int) -> list[int]:
        """The tokens that finish `marker`, of which `written` bytes are out, with `beyond` more."""
        key, rest = (marker, written, beyond), marker[written:]
        if key not in self._reaching:
            holding = [n for n, text in enumerate(self.tokens[: self.width]) if rest in text]
            self._reaching[key] = [
                token
                for token in holding
                for text in [self.tokens[token][: len(self.tokens[token]) - beyond]]
                if (text.startswith(rest) if written else rest in text)
            ]
        return self._reaching[key]
