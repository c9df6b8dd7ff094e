"""From a prompt string to token ids: control tokens parsed, escaped ones left as text."""

import secrets
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.prompt.escape import ESCAPE, Escaper, Parsed
from mlx_driver.utils.prompt.vocabulary import Vocabulary

# Prose has about four characters to a token. A prompt with more than this many for each token
# of the context is counted slice by slice first, and cutting can add a few tokens to a slice.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16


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

    def encode(self, prompt: str) -> list[int]:
        parsed = self._escaper.parse(prompt)
        ids = None if parsed.needed_escapes else self._encode_whole(parsed)
        if ids is None:
            ids = self._encode_blind(parsed)
        # A template may put a line break before its BOS.
        if self._opening and self._opening[0] not in ids[:2]:
            return self._opening + ids
        return ids

    def refuse_overflow(self, text: str, limit: int | None) -> None:
        """Refuse text that is far past `limit` tokens, having read little more than that many."""
        if limit is None or len(text) <= max(_SLICE, limit * _SUSPECT_CHARACTERS_PER_TOKEN):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE].replace(ESCAPE, "")
            count += len(token_ids(self._tokenizer, piece)) - _TOKENS_ADDED_BY_A_CUT
            if count > limit:
                raise DriverError(
                    f"context length exceeded: the prompt has at least {count} tokens,"
                    f" and the context holds {limit}",
                    "context_overflow",
                )

    def _encode_whole(self, parsed: Parsed) -> list[int] | None:
        """The tokenizer's own ids, unless its normalizer or its merges made up a control token."""
        ids = token_ids(self._tokenizer, parsed.text)
        spelled = [self._controls[token] for _, token in parsed.controls]
        is_control = self._forbidden.__contains__
        return ids if list(filter(is_control, ids)) == list(filter(is_control, spelled)) else None

    def _encode_blind(self, parsed: Parsed) -> list[int]:
        blind = self._blind
        pieces, start = [], 0
        for at, token in parsed.controls:
            added = self._vocabulary.added_tokens[token]
            pieces += [parsed.text[start:at], blind.stand_ins[added.lstrip, added.rstrip]]
            start = at + len(token)
        controls = (self._controls[token] for _, token in parsed.controls)
        ids = []
        for found in token_ids(blind.tokenizer, "".join([*pieces, parsed.text[start:]])):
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
