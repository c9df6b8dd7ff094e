"""From a prompt string to token ids: control tokens parsed, escaped ones left as text."""

import secrets
import threading
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import xxhash
from tokenizers import AddedToken, Tokenizer

from mlx_driver.utils.chat.escape import ESCAPE, Escaper, Parsed
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.errors import ContextOverflow

# Prose has about four characters to a token. A prompt with more than this many for each token
# of the context is counted slice by slice first, and cutting can add a few tokens to a slice.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16
_SHORTEST_PASSAGE = 256
_REMEMBERED_CHARACTERS = 2 << 20
_REMEMBERED_COUNTS = 1 << 17


class _Passage(NamedTuple):
    text: str
    controls: tuple[tuple[int, str], ...]
    # Whether it also spells a control token that must stay text.
    escaped: bool


class _Blind(NamedTuple):
    """A tokenizer that knows no control token. Unguessable stand-ins hold their places, so that
    the library still deals with the spaces around them."""

    tokenizer: Tokenizer
    stand_ins: dict[tuple[bool, ...], str]
    # Its ids for added tokens differ from the real ones. A stand-in's is None.
    real_ids: dict[int | None, int | None]


def token_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike encode, this releases the GIL and skips the offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


class Encoder:
    def __init__(self, vocabulary: Vocabulary, controls: dict[str, int], escaper: Escaper) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._controls = controls
        self._escaper = escaper
        self._forbidden = set(controls.values())
        # The unknown token is the only spelling of a character that the vocabulary lacks.
        named = vocabulary.named_tokens.get("unk_token")
        unknown = controls.get(getattr(self._tokenizer.model, "unk_token", named) or "")
        if unknown is not None and unknown not in {*vocabulary.eos_ids, vocabulary.bos_id}:
            self._forbidden.remove(unknown)
        sample = self._tokenizer.encode("a")
        self._opening: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        # Control tokens whose match takes nothing from the text before them.
        self._standing_alone = {
            text
            for text, token in vocabulary.added_tokens.items()
            if not (token.lstrip or token.single_word)
            and not (token.normalized and self._tokenizer.normalizer is not None)
        }
        self._recent: OrderedDict[_Passage, Sequence[int]] = OrderedDict()
        self._recent_size = 0
        self._counts: dict[int, int] = {}
        self._lock = threading.Lock()

    def encode(self, prompt: str) -> list[int]:
        ids: list[int] = []
        for passage in self._passages(self._escaper.parse(prompt)):
            ids += self._recall(passage)
        # A template may put a line break before its BOS.
        if self._opening and self._opening[0] not in ids[:2]:
            return self._opening + ids
        return ids

    def count(self, text: str) -> int:
        key = xxhash.xxh3_128_intdigest(text.encode())
        if (count := self._counts.get(key)) is None:
            if len(self._counts) >= _REMEMBERED_COUNTS:
                self._counts.clear()
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            count = self._counts[key] = sum(len(token_ids(self._tokenizer, s)) for s in slices)
        return count

    def refuse_overflow(self, text: str, limit: int | None) -> None:
        """Refuse text that is far past `limit` tokens, having read little more than that many."""
        if limit is None or len(text) <= max(_SLICE, limit * _SUSPECT_CHARACTERS_PER_TOKEN):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE].replace(ESCAPE, "")
            count += len(token_ids(self._tokenizer, piece)) - _TOKENS_ADDED_BY_A_CUT
            if count > limit:
                raise ContextOverflow(count, limit, exact=False)

    def _passages(self, parsed: Parsed) -> Iterator[_Passage]:
        """Cut before control tokens. The tokenizer does so too, so no id changes."""
        start = 0
        controls: list[tuple[int, str]] = []
        escapes = parsed.needed_escapes
        for at, token in [*parsed.controls, (len(parsed.text), "")]:
            if not token or (at - start >= _SHORTEST_PASSAGE and token in self._standing_alone):
                escaped = bisect_right(escapes, start) < bisect_right(escapes, at)
                yield _Passage(parsed.text[start:at], tuple(controls), escaped)
                start, controls = at, []
            controls.append((at - start, token))

    def _recall(self, passage: _Passage) -> Sequence[int]:
        """Hosts resend the conversation every turn, and only its end is new."""
        with self._lock:
            if (known := self._recent.get(passage)) is not None:
                self._recent.move_to_end(passage)
                return known
        ids = array("I", self._encode_passage(passage))
        with self._lock:
            if self._recent.setdefault(passage, ids) is ids:
                self._recent_size += len(passage.text) + _SHORTEST_PASSAGE
            while self._recent_size > _REMEMBERED_CHARACTERS:
                oldest, _ = self._recent.popitem(last=False)
                self._recent_size -= len(oldest.text) + _SHORTEST_PASSAGE
        return ids

    def _encode_passage(self, passage: _Passage) -> list[int]:
        if not passage.escaped:
            # The tokenizer's own ids stand, unless its normalizer or merges made a control token.
            ids = token_ids(self._tokenizer, passage.text)
            spelled = [self._controls[token] for _, token in passage.controls]
            is_control = self._forbidden.__contains__
            if list(filter(is_control, ids)) == list(filter(is_control, spelled)):
                return ids
        return self._encode_blind(passage)

    def _encode_blind(self, passage: _Passage) -> list[int]:
        blind = self._blind
        pieces, start = [], 0
        for at, token in passage.controls:
            added = self._vocabulary.added_tokens[token]
            pieces += [passage.text[start:at], blind.stand_ins[added.lstrip, added.rstrip]]
            start = at + len(token)
        controls = (self._controls[token] for _, token in passage.controls)
        ids = []
        for found in token_ids(blind.tokenizer, "".join([*pieces, passage.text[start:]])):
            real = blind.real_ids.get(found, found)
            if real is None:
                ids.append(next(controls))
            elif real in self._forbidden:
                ids += self._spell_out(real)
            else:
                ids.append(real)
        return ids

    def _spell_out(self, control_id: int) -> list[int]:
        """One character at a time, for a control token that the base vocabulary also holds."""
        model = self._tokenizer.model
        text = model.id_to_token(control_id)
        return [token.id for character in text for token in model.tokenize(character)]

    @cached_property
    def _blind(self) -> _Blind:
        real = self._tokenizer
        tokenizer = Tokenizer(real.model)
        tokenizer.normalizer = real.normalizer
        tokenizer.pre_tokenizer = real.pre_tokenizer
        sides = list(product((False, True), repeat=2))
        stand_ins = {side: f"\0{secrets.token_hex(12)}\0" for side in sides}
        tokens = [
            AddedToken(text, lstrip=left, rstrip=right, normalized=False)
            for (left, right), text in stand_ins.items()
        ]
        added = self._vocabulary.added_tokens
        tokens += [token for text, token in added.items() if text not in self._controls]
        tokenizer.add_tokens(tokens)
        real_ids = {tokenizer.token_to_id(t.content): real.token_to_id(t.content) for t in tokens}
        return _Blind(tokenizer, stand_ins, real_ids)
