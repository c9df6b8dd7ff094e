"""Sample replies as a template writes them, and the means to compare them."""

import re
from functools import cached_property
from itertools import takewhile

from mlx_driver.utils.chat.calls.pattern import SLOTS
from mlx_driver.utils.chat.controls import Finder
from mlx_driver.utils.chat.template import Turn
from mlx_driver.utils.chat.traits import TemplateTraits, tag
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.protocol.requests import Tool

QUESTION, WORDS, THOUGHT = tag(1), tag(2), tag(3)

_TAG = re.compile(rf"<[^<>\s{SLOTS}]+>|\[/?[A-Z_]+\]")
_UNIT = re.compile(rf"{_TAG.pattern}|</?[^<>\s=\"'{SLOTS}]+|\w+|(?s:.)")


class Samples:
    """Texts are compared in units, so that no tag, token or word is cut in two."""

    def __init__(self, vocabulary: Vocabulary, traits: TemplateTraits) -> None:
        self.traits = traits
        self.added = {text for text in vocabulary.added_tokens if text.strip()}
        self._finder = Finder([text for text in self.added if not text[0].isalnum()])
        self._eos = set(map(vocabulary.tokenizer.id_to_token, vocabulary.eos_ids))

    def reply(self, turn: Turn, tools: list[Tool] | None = None) -> str:
        """All that follows the question when `turn` answers it. Nothing if that is refused."""
        question = self.traits.turn("user", QUESTION)
        return self.traits.attempt([question, turn], tools).partition(QUESTION)[2]

    @cached_property
    def prompt(self) -> str:
        """What follows the question when the model is to answer."""
        question = self.traits.turn("user", QUESTION)
        return self.traits.attempt([question], generation_prompt=True).partition(QUESTION)[2]

    @cached_property
    def plain(self) -> tuple[str, str]:
        """What stands before and after the words of an answer."""
        before, _, after = self.reply(self.traits.turn("assistant", WORDS)).partition(WORDS)
        return before, after

    @cached_property
    def thoughtful(self) -> str:
        """An answer with reasoning."""
        return self.reply(self.traits.turn("assistant", WORDS) | self.traits.reasoning(THOUGHT))

    @cached_property
    def thoughtful_call(self) -> str:
        """A call with reasoning, which some templates show only there."""
        turn = self.traits.calling([(WORDS, {"word": "a"})]) | self.traits.reasoning(THOUGHT)
        return self.reply(turn)

    @cached_property
    def ordinary(self) -> str:
        """All the markup of replies that make no call."""
        return "".join([self.prompt, *self.plain, self.thoughtful])

    def own_part(self, text: str) -> str:
        """`text` less the markup that it shares with the start of the prompt or of an answer."""
        shared = self.units(self.common_start(text, self.plain[0]))
        while shared and not self.is_tag(shared[-1]):
            shared.pop()
        return text[max(len("".join(shared)), len(self.common_start(text, self.prompt))) :]

    def before_eos(self, text: str) -> str:
        return "".join(takewhile(lambda unit: unit not in self._eos, self.units(text)))

    def units(self, text: str) -> list[str]:
        tokens = dict(self._finder.find_all(text))
        units, at = [], 0
        while found := _UNIT.match(text, at):
            units.append(tokens.get(at, found[0]))
            at += len(units[-1])
        return units

    def is_tag(self, unit: str) -> bool:
        return bool(_TAG.fullmatch(unit)) or (unit in self.added and not unit[0].isalnum())

    def tags(self, text: str) -> list[str]:
        return list(filter(self.is_tag, self.units(text)))

    def common_start(self, first: str, second: str) -> str:
        return "".join(_shared(self.units(first), self.units(second)))

    def common_end(self, first: str, second: str) -> str:
        return "".join(reversed(_shared(self.units(first)[::-1], self.units(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [unit for unit, _ in pairs]
