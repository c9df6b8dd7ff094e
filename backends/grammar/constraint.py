"""Which tokens one sequence may choose next, and which it has no choice about.

A reply is either thinking or not. While it thinks, only the closing marker and the budget matter.
While it does not, it follows its grammar if it has one, and is otherwise free until it opens a
call. Until its text departs from the opening marker, it may still turn to thinking instead. Markers
are found in the text, as the markup parser finds them, so the two agree however one is tokenized.
"""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mlx_driver.backends.grammar.compiled import Grammar, complaint
from mlx_driver.backends.grammar.opening import Openings, Seen
from mlx_driver.backends.grammar.vocabulary import Mask, Vocabulary
from mlx_driver.utils.chat.dialect import Block
from mlx_driver.utils.errors import DriverError

if TYPE_CHECKING:
    from llguidance import LLMatcher


# More than any marker's length.
_RECENT_BYTES = 64
START = b"\xff"  # No text holds this byte.


@dataclass(frozen=True)
class Rules:
    vocabulary: Vocabulary
    grammar: Grammar | None
    block: Block | None
    # How many tokens of reasoning the reply may spend.
    budget: int | None
    # Without a grammar: markers that the reply may not finish. START is the start of its answer.
    barred: tuple[bytes, ...] = ()
    # Without a grammar: how a call opens, and the grammar that takes over from there.
    calls: tuple[Openings, Grammar] | None = None


class Constraint:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._vocabulary = rules.vocabulary
        self._grammar = rules.grammar
        self._banned: tuple[int, ...] = ()
        self._thinking = False
        self._spent = 0
        # The last bytes of text, in which a marker may have begun.
        self._recent = START
        self._seen = Seen()
        # Markup that must come next.
        self._queue: list[int] = []
        # Under a grammar: the rest of the opening marker, while the reply has kept to it.
        self._opener: list[int] = []
        # None without a grammar, and while the reply cannot be the start of the answer.
        self._matcher: LLMatcher | None = None
        if rules.grammar:
            self._matcher = rules.grammar.matcher()
            self._opener = self._vocabulary.spell(rules.block.start) if rules.block else []

    def prime(self, text: str) -> bool:
        """Take `text` as the start of the reply. False if the grammar cannot continue it."""
        block, grammar = self._rules.block, self._grammar
        if grammar is None:
            if block and text.rfind(block.start) > text.rfind(block.end):
                self._think("")
            else:
                self._follow(text.rpartition(block.end)[2] if block else text)
            return True
        if block and text.startswith(block.start):
            thought, closed, text = text.removeprefix(block.start).partition(block.end)
            if not closed:
                self._think(thought)
                return True
            self._opener = []
            written = max(n for n in range(len(block.gap) + 1) if text.startswith(block.gap[:n]))
            text = text[written:]
            if not text:
                self._queue = self._vocabulary.spell(block.gap[written:])
        for tokens in (self._vocabulary.spell(text), self._vocabulary(text.encode())):
            if self.viable(tokens) == len(tokens) and not {*tokens} & {*self._vocabulary.eos_ids}:
                for token in tokens:
                    self.consume(token)
                return True
        return False

    @property
    def complete(self) -> bool:
        """Whether nothing but EOS can follow."""
        matcher = self._answering()
        return matcher is not None and matcher.is_stopped() and matcher.is_accepting()

    def allowed(self) -> Mask | None:
        """The tokens that may come next; None when any may."""
        vocabulary, grammar = self._vocabulary, self._grammar
        if self._queue:
            mask = np.zeros(vocabulary.width, np.bool_)
            mask[self._queue[0]] = True
        elif self._matcher and grammar:
            bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            self._check(self._matcher)
            mask = (bias[: vocabulary.width] != 0) & grammar.permitted
            mask[vocabulary.eos_ids] = self._matcher.is_accepting()
            mask[self._opener[:1]] = True
            if not mask.any():
                raise DriverError("no token of this model can continue the grammar", "unsupported")
        elif excluded := self._excluded():
            mask = np.ones(vocabulary.width, np.bool_)
            mask[excluded] = False
        else:
            return None
        return mask

    def start(self) -> list[int]:
        """Consume and return the tokens that are forced from here."""
        forced: list[int] = []
        while self._queue:
            forced.append(self._queue[0])
            self.consume(self._queue[0])
        if matcher := self._answering():
            tokens = matcher.compute_ff_tokens()
            if tokens:
                matcher.consume_tokens(tokens)
            self._check(matcher)
            self._resume()
            forced += tokens
        return forced

    def advance(self, token: int) -> list[int]:
        """Consume a chosen token, then consume and return the tokens that it forces."""
        self.consume(token)
        return [] if token in self._vocabulary.eos_ids else self.start()

    def consume(self, token: int) -> None:
        if token in self._vocabulary.eos_ids:
            return
        if self._queue:
            self._queue = self._queue[1:]
            if not self._queue:
                self._mind_budget()
        elif self._matcher is None:
            self._watch(token)
        elif [token] == self._opener[:1]:
            self._opener = self._opener[1:]
            if self._opener and self._matcher.validate_tokens([token]):
                self._matcher.consume_token(token)
            else:
                self._queue = self._opener
                self._think("")
        else:
            self._opener = []
            self._matcher.consume_token(token)
            self._check(self._matcher)
            self._resume()

    def guess(self) -> list[int]:
        """A draft of text that is certain, but not forced because a longer token may cover it."""
        matcher = self._answering()
        text = matcher.compute_ff_bytes() if matcher else b""
        return self._vocabulary(text) if text.isascii() else []

    def viable(self, draft: list[int]) -> int:
        """How many of the first tokens of `draft` could be accepted."""
        if self._answering():
            return self._viable_answer(draft)
        trial = self.copy()
        for count, token in enumerate(draft):
            if trial._answering():
                return count + trial._viable_answer(draft[count:])
            if not trial._accepts(token):
                return count
            trial.consume(token)
        return len(draft)

    def copy(self) -> "Constraint":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy() if self._matcher else None
        return twin

    def _answering(self) -> "LLMatcher | None":
        """The matcher, when it alone decides what comes next."""
        return None if self._queue or self._opener else self._matcher

    def _accepts(self, token: int) -> bool:
        if self._queue:
            return token == self._queue[0]
        if self._matcher:
            return token in self._opener[:1] or self._viable_answer([token]) == 1
        return token not in self._excluded()

    def _viable_answer(self, draft: list[int]) -> int:
        vocabulary, grammar = self._vocabulary, self._grammar
        assert self._matcher and grammar
        tokens = []
        for token in draft:
            if token in vocabulary.eos_ids:
                tokens.append(vocabulary.eos_token_id)
            if token >= vocabulary.width or not grammar.permitted[token]:
                break
            tokens.append(token)
        if self._matcher.is_stopped():
            return int(tokens[:1] == [vocabulary.eos_token_id])
        return self._matcher.validate_tokens(tokens)

    def _excluded(self) -> list[int]:
        """What may not come next where no matcher applies."""
        block = self._rules.block
        if not (self._grammar and block):
            barred = () if self._thinking else self._rules.barred
            return [
                *self._banned,
                *(token for marker in barred for token in self._reaching(marker, 0)),
            ]
        # The answer is still owed, and must begin on a token of its own.
        return [*self._vocabulary.eos_ids, *self._reaching(block.end.encode(), 1)]

    def _reaching(self, marker: bytes, beyond: int) -> list[int]:
        """The tokens that would finish `marker` here, and go on for at least `beyond` bytes."""
        return [
            token
            for written in range(marker.startswith(START), len(marker))
            if self._recent.endswith(marker[:written])
            for token in self._vocabulary.reaching(marker, written, beyond)
        ]

    def _watch(self, token: int) -> None:
        """Follow free text into and out of thinking, and up to a call."""
        block = self._rules.block
        text = self._recent + self._vocabulary.tokens[token]
        # Whitespace does not start an answer.
        self._recent = START if text.rstrip() == START else text[-_RECENT_BYTES:]
        if block and self._thinking:
            if block.end.encode() in text:
                self._stop_thinking(block.gap if self._grammar else "")
            else:
                self._spent += 1
                self._mind_budget()
        elif block and block.start.encode() in text:
            self._think("")
        else:
            self._watch_for_call(self._vocabulary.tokens[token])

    def _watch_for_call(self, piece: bytes) -> None:
        if self._rules.calls is None:
            return
        openings, grammar = self._rules.calls
        found = openings.after(self._seen, piece)
        if isinstance(found, Seen):
            self._seen = found
            return
        # Text that is already past the marker may not fit, and then the reply stays free.
        self._seen, matcher = Seen(message=None), grammar.matcher()
        tokens = self._vocabulary.spell(found.decode(errors="replace"))
        if matcher.try_consume_tokens(tokens) == len(tokens):
            self._grammar, self._matcher, self._recent = grammar, matcher, b""

    def _resume(self) -> None:
        """A reply that a call has bound is free again once the call is whole."""
        if (
            self._grammar
            and self._grammar.resumes
            and self._matcher
            and self._matcher.is_accepting()
        ):
            self._grammar = self._matcher = None

    def _follow(self, text: str) -> None:
        """Take `text` as the start of a free reply. A call that it has broken stays free."""
        self._recent = (START + text.lstrip().encode())[-_RECENT_BYTES:]
        for token in self._vocabulary.spell(text) if self._rules.calls else ():
            if self._matcher and not self._accepts(token):
                self._grammar = self._matcher = None
            if self._matcher:
                self.consume(token)
            elif token < self._vocabulary.width:
                self._watch_for_call(self._vocabulary.tokens[token])

    def _think(self, thought: str) -> None:
        self._thinking, self._matcher, self._opener = True, None, []
        self._recent = thought.encode()[-_RECENT_BYTES:]
        self._mind_budget()

    def _mind_budget(self) -> None:
        block, budget = self._rules.block, self._rules.budget
        if not (block and self._thinking) or self._queue or budget is None or self._spent < budget:
            return
        self._stop_thinking(block.end + block.gap)
        # Or a greedy model could open and close blocks for ever.
        if (opener := self._vocabulary.controls.get(block.start)) is not None:
            self._banned = (opener,)

    def _stop_thinking(self, markup: str) -> None:
        self._thinking, self._recent = False, START
        self._seen = Seen()
        self._queue = self._vocabulary.spell(markup)
        self._matcher = self._grammar.matcher() if self._grammar else None

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            raise DriverError(f"the grammar could not go on: {complaint(matcher)}", "unsupported")
