"""Which tokens are markup, and where a string spells them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from mlx_driver.utils.chat.vocabulary import Vocabulary

# Templates assemble these from a role's name, so their source need not spell them.
_BARRED = re.compile(r"<[|｜].*>|<.*[|｜]>")
# Sets a tag apart from an added word or a run of spaces that a template happens to contain.
_TAG = re.compile(r"<.+|\W.*[^\W_].*|.*[^\W_].*[>\]]")


def control_tokens(vocabulary: Vocabulary, markers: Collection[str], markup: str) -> dict[str, int]:
    """The added tokens that text must never turn into. `markup` is what the template can write."""
    tokenizer = vocabulary.tokenizer
    # Image placeholders and their kin are named in config.json.
    reserved = vocabulary.eos_ids | {
        value
        for key, value in vocabulary.model_config.items()
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
    }
    markup = "\n".join([markup, *markers])
    controls = {}
    for text, token in vocabulary.added_tokens.items():
        token_id = tokenizer.token_to_id(text)
        # Some checkpoints declare an everyday token, such as "!", to be their padding.
        everyday = (len(text) == 1 or text.isalnum()) and (
            tokenizer.model.token_to_id(text) is not None
        )
        if token_id is None or everyday or not text.replace("▁", " ").strip():
            continue
        if (
            token.special
            or token_id in reserved
            or _BARRED.fullmatch(text)
            or (_TAG.fullmatch(text) and text in markup)
        ):
            controls[text] = token_id
    return controls


class Finder:
    """Finds any of thousands of strings. One pattern of them all takes too long to compile."""

    def __init__(self, strings: Collection[str]) -> None:
        self._strings = frozenset(strings)
        lengths = defaultdict(set)
        for string in strings:
            lengths[string[0]].add(len(string))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        openings = sorted({re.escape(string[:3]) for string in strings})
        self._opening = re.compile("|".join(openings) or "(?!)")

    def find(self, text: str, start: int = 0) -> tuple[int, str] | None:
        """The leftmost and then longest string from `start` on, as the tokenizer would choose."""
        while match := self._opening.search(text, start):
            at = match.start()
            for length in self._lengths[text[at]]:
                if (candidate := text[at : at + length]) in self._strings:
                    return at, candidate
            start = at + 1
        return None

    def find_all(self, text: str) -> Iterator[tuple[int, str]]:
        start = 0
        while found := self.find(text, start):
            yield found
            start = found[0] + len(found[1])
