"""Which roles and orders of turns a template takes, found by trying it on each."""

from dataclasses import replace
from enum import Enum
from functools import cache

from mlx_driver.utils.chat.conversation.entries import Entry, EntryCall
from mlx_driver.utils.chat.conversation.rendering import Renderer
from mlx_driver.utils.chat.traits import FUNCTION, SAMPLE_TOOL, named_id, sample_id, tag
from mlx_driver.utils.errors import DriverError


class Ability(Enum):
    """Each value lists conversations that the template must render, a letter for each turn.

    S, U, A: a system message, a user's, an assistant's.  E: an empty assistant's.
    C: a call.  P: two calls.  W: a call with words.  R: a call with words and reasoning.
    T: a result.  F: one in the old role `function`.  N: one with no name.
    X, Y: a call and a result with OpenAI's kind of id.  x, y: the same with no id.
    """

    SYSTEM = "SU"
    LASTING_SYSTEM = "SUCT SUA"
    SECOND_SYSTEM = "SSU"
    LATE_SYSTEM = "UASU US"
    NO_USER = "S"
    ASSISTANT_FIRST = "AU SAU"
    USER_TWICE = "UU"
    ASSISTANT_TWICE = "UAAU"
    EMPTY_ASSISTANT = "UEU"
    CALLS = "UC"
    UNANSWERED_CALL = "UCU"
    PARALLEL_CALLS = "UP"
    WORDS_WITH_CALL = "UW"
    REASONING_WITH_WORDS = "UR"
    WORDS_BEFORE_CALL = "UACTAU"
    RESULTS = "UCT"
    PARALLEL_RESULTS = "UPTT"
    FUNCTION_ROLE = "UCF"
    UNNAMED_RESULT = "UCN"
    ANY_IDS = "UXY"
    NO_IDS = "Uxy"
    UNASKED_RESULT = "UAT UT"
    USER_AFTER_RESULT = "UCTU"
    EMPTY_AFTER_RESULT = "UCTEU"


_WORDS = tag(999_999)


class Abilities:
    def __init__(self, renderer: Renderer, with_tools: bool) -> None:
        self._tools = [SAMPLE_TOOL] * (with_tools and not renderer.traits.lists_in_system)
        self._renderer = renderer
        self.has = cache(self._has)
        self.reads_ids = cache(self._reads_ids)

    def _has(self, ability: Ability) -> bool:
        if ability in (Ability.WORDS_WITH_CALL, Ability.REASONING_WITH_WORDS):
            # Some templates show the words only of a first call, or of one that comes last.
            letters = f"UCT{ability.value[1:]}T" if self.has(Ability.RESULTS) else ability.value
            return _WORDS in self._render(self._entries(letters))
        return all(self._render(self._entries(letters)) for letters in ability.value.split())

    def _reads_ids(self) -> bool:
        """Whether the template finds a result's call by its id, and not by its place."""
        *asked, first, second = self._entries("UPTT")
        asked[-1] = replace(asked[-1], calls=(asked[-1].calls[0], self._call(1, "other")))
        swapped = [replace(first, call_id=second.call_id), replace(second, call_id=first.call_id)]
        return self._render([*asked, first, second]) != self._render([*asked, *swapped])

    def _render(self, entries: list[Entry]) -> str:
        try:
            return self._renderer.render(entries, self._tools, entries[-1].role != "assistant", {})
        except DriverError:
            return ""

    def _call(self, number: int, name: str = FUNCTION) -> EntryCall:
        form = self._renderer.traits.calls
        call_id = named_id(name, number) if form and form.named_by_id else sample_id(number)
        return EntryCall(name, {"word": "a"}, call_id)

    def _entries(self, letters: str) -> list[Entry]:
        call = self._call(0)
        calling = Entry("assistant", calls=(call,))
        result = Entry("tool", ("a",), name=FUNCTION, call_id=call.id)
        kinds = {
            "S": Entry("system", ("a",)),
            "U": Entry("user", ("a",)),
            "A": Entry("assistant", ("a",)),
            "E": Entry("assistant", ("",)),
            "C": calling,
            "P": replace(calling, calls=(call, self._call(1))),
            "W": replace(calling, parts=(_WORDS,)),
            "R": replace(calling, parts=(_WORDS,), reasoning="a"),
            "X": replace(calling, calls=(call._replace(id="call_a"),)),
            "x": replace(calling, calls=(call._replace(id=None),)),
            "T": result,
            "F": replace(result, role="function"),
            "N": replace(result, name=None),
            "Y": replace(result, call_id="call_a"),
            "y": replace(result, call_id=None),
        }
        entries = [kinds[letter] for letter in letters]
        if letters.endswith("TT"):
            entries[-1] = replace(result, parts=("b",), call_id=self._call(1).id)
        return entries
