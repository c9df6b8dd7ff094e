"""Where messages end, in a template's output and in token ids."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from mlx_driver.utils.chat.controls import Finder
from mlx_driver.utils.chat.encoder import token_ids
from mlx_driver.utils.chat.traits import SAMPLE_TOOL, TemplateTraits, tag, until_next_tag
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.protocol.requests import Tool

# Text added to a message can change how its last few tokens split.
_MARGIN = 4
_ENDING_TOKENS = 12
_ROLES = ("system", "user", "assistant", "tool")


def text_after(traits: TemplateTraits, role: str, tools: list[Tool] | None = None) -> str:
    """What the template writes between a message of this role and the next."""
    turns = traits.around(traits.turn(role, tag(0)))
    turns.append(traits.turn("user" if role == "assistant" else "assistant", tag(3)))
    return until_next_tag(traits.attempt(turns, tools).partition(tag(0))[2])


class Turns:
    def __init__(
        self, vocabulary: Vocabulary, traits: TemplateTraits, controls: dict[str, int]
    ) -> None:
        self._vocabulary = vocabulary
        self._traits = traits
        self._controls = controls
        self._finder = Finder(controls)
        # A turn's end and the next one's start are the first two tokens after a reply. After a
        # question only the first is sure, as the opening of the reasoning can follow it.
        self.delimiters = {
            token
            for role, sure in (("assistant", 2), ("user", 1))
            for _, token in islice(self._finder.find_all(text_after(traits, role)), sure)
        } | {token for token, token_id in controls.items() if token_id in vocabulary.eos_ids}

    def marks(self, ids: list[int]) -> list[int]:
        """Ascending prefix lengths that stop a few tokens short of the end of each message."""
        ends = sorted({at for ending in self._endings for at in _occurrences(ids, ending)})
        if ends and self._system_joint:
            ends[:0] = list(_occurrences(ids[: ends[0]], self._system_joint))[-1:]
        marks, previous = [], 0
        for end in ends:
            # Two endings in a row close the same message.
            if end - previous > _MARGIN:
                marks.append(end - _MARGIN)
            previous = end
        return marks

    @cached_property
    def _endings(self) -> set[tuple[int, ...]]:
        texts = [text_after(self._traits, role) for role in _ROLES]
        texts.append(text_after(self._traits, "system", [SAMPLE_TOOL]))
        endings = {self._ending(text) for text in texts if text.strip()}
        return (endings | {(token_id,) for token_id in self._vocabulary.eos_ids}) - {()}

    def _ending(self, text: str) -> tuple[int, ...]:
        text = text.rstrip()
        found = self._finder.find(text)
        if found and not text[: found[0]].strip():
            return (self._controls[found[1]],)
        # Leave out the line break or space, which can merge with the message's last token.
        space = text.removesuffix(text.lstrip())
        skipped = len(self._ids_after_a_word(space))
        # Stop at the end of the first line: what follows can depend on the next message's role.
        line = space + text.lstrip().splitlines()[0]
        return tuple(self._ids_after_a_word(line)[skipped:][:_ENDING_TOKENS])

    @cached_property
    def _system_joint(self) -> list[int]:
        """The blank line with which some templates join the system text to the first question."""
        text = text_after(self._traits, "system")
        return self._ids_after_a_word(text) if text.isspace() else []

    def _ids_after_a_word(self, text: str) -> list[int]:
        tokenizer = self._vocabulary.tokenizer
        return token_ids(tokenizer, "a" + text)[len(token_ids(tokenizer, "a")) :]


def _occurrences(ids: list[int], sequence: Iterable[int]) -> Iterator[int]:
    wanted, at = list(sequence), -1
    while True:
        try:
            at = ids.index(wanted[0], at + 1)
        except ValueError:
            return
        if ids[at : at + len(wanted)] == wanted:
            yield at
