"""Decides, before any output, how a request's reply is constrained and parsed."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from mlx_driver.backends.grammar.compiled import Grammar, Wanted
from mlx_driver.backends.grammar.constraint import START, Constraint, Rules
from mlx_driver.backends.grammar.opening import Openings
from mlx_driver.backends.grammar.vocabulary import Vocabulary
from mlx_driver.utils.chat.calls.known import CHANNEL, MESSAGE
from mlx_driver.utils.chat.calls.pattern import NAME
from mlx_driver.utils.chat.calls.tools import Definitions, definitions_of
from mlx_driver.utils.chat.dialect import ASSISTANT
from mlx_driver.utils.chat.markup import Expected, MarkupParser
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.chat.thinking import switch
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import NamedTool, Options, PromptRequest, TextFormat, Tool

_KEPT_GRAMMARS = 32


@dataclass(frozen=True)
class Plan:
    # For one sequence, already past the primer. Copy it for each further one.
    constraint: Constraint | None
    parser: Callable[[], MarkupParser]


class Planner:
    """One model's planner. Any thread may use it, and none waits while another compiles."""

    def __init__(self, prompter: Prompter, width: int) -> None:
        """`width` is that of the logits."""
        self._prompter = prompter
        self._dialect = prompter.dialect
        self._controls = prompter.controls
        self._width = width
        self._building, self._lock = threading.Lock(), threading.Lock()
        self._built: Vocabulary | None = None
        self._grammars: OrderedDict[bytes, Grammar] = OrderedDict()

    def plan(self, request: PromptRequest, prompt_tail: str, primer: str) -> Plan:
        dialect, options = self._dialect, request.options
        definitions = _callable(options, request.tools)
        must_call = options.tool_choice not in ("auto", "none")
        answer = options.response_format
        if must_call or isinstance(answer, TextFormat):
            answer = None
        expected = Expected(
            lead=self._lead(prompt_tail.removesuffix(primer), primer),
            deltas=options.stream_tool_calls,
        )
        budget = self._budget(request, expected.lead)
        if answer or must_call:
            wanted = Wanted(answer, definitions, bool(options.parallel_tool_calls), not must_call)
            return self._bound(wanted, budget, expected, primer)

        calls = None
        if definitions:
            parallel = options.parallel_tool_calls is not False
            grammar = self._grammar(
                Wanted(None, definitions, parallel, True, resumes=parallel and self._resumes())
            )
            calls = Openings(dialect, definitions), grammar
            expected = expected._replace(functions=grammar.functions)
        constraint = None
        barred = self._call_markers() if request.tools and not definitions else ()
        if budget is not None or barred or calls:
            rules = Rules(self._vocabulary(), None, dialect.block, budget, barred, calls)
            constraint = Constraint(rules)
            constraint.prime(expected.lead + primer)
        return Plan(constraint, partial(MarkupParser, dialect, expected))

    def _budget(self, request: PromptRequest, lead: str) -> int | None:
        """Many thinking models have no switch. Their block is closed as soon as it opens."""
        block, budget = self._dialect.block, request.options.max_reasoning_tokens
        if block and budget is None and request.reasoning_effort == "none":
            return (
                0
                if switch(request) is False and self._dialect.reasons and block.end not in lead
                else None
            )
        return budget if block else None

    def _resumes(self) -> bool:
        """Whether the model is free again after a call. One that was only just taught the syntax
        would go on to make up the result."""
        syntax = self._dialect.syntax
        marked = not any(trigger.anchored for trigger in syntax.triggers)
        closed = bool(syntax.end.strip()) or not syntax.start.strip()
        return self._dialect.knows_syntax and syntax.between is not None and marked and closed

    def _call_markers(self) -> tuple[bytes, ...]:
        """What a reply that may make no call must not write."""
        dialect = self._dialect
        markers = [
            START * trigger.anchored + trigger.pattern.removesuffix("=functions.").encode()
            for trigger in dialect.syntax.triggers
            if NAME not in trigger.pattern
        ]
        # Stopped at the end of a marker that it spells out, a small model only misspells it.
        spelled = dialect.syntax.triggers[0].pattern not in self._controls
        if spelled and not (dialect.knows_syntax or dialect.reasons):
            markers.append(START + markers[0][:1])
        return tuple(markers)

    def _bound(self, wanted: Wanted, budget: int | None, expected: Expected, primer: str) -> Plan:
        dialect, block = self._dialect, self._dialect.block
        begun = block is not None and (expected.lead + primer).startswith(block.start)
        # A primer may have its own spacing.
        for attempt in (wanted, wanted._replace(loose_calls=True, loose_answer=True)):
            grammar = self._grammar(attempt)
            thinks = begun or (grammar.may_think and (dialect.reasons or budget is not None))
            rules = Rules(self._vocabulary(), grammar, block if thinks else None, budget)
            constraint = Constraint(rules)
            if constraint.prime(expected.lead + primer):
                expected = expected._replace(
                    functions=grammar.functions, bound=True, thinks=thinks, problem=grammar.problem
                )
                return Plan(constraint, partial(MarkupParser, dialect, expected))
        owed = "the call that tool_choice requires"
        owed = "an answer in response_format" if wanted.answer else owed
        raise DriverError(f"the primer is not the start of {owed}")

    def _grammar(self, wanted: Wanted) -> Grammar:
        subjects = ["response_format"] * bool(wanted.answer) + ["tools"] * bool(wanted.definitions)
        schemas = {name: each["parameters"] for name, each in wanted.definitions.items()}
        key = msgspec.json.encode([wanted.answer, schemas, *wanted[2:]])
        enforce("schema_bytes", len(key), " and ".join(subjects))
        with self._lock:
            grammar = self._grammars.get(key)
        grammar = grammar or Grammar(self._vocabulary(), self._dialect, wanted)
        with self._lock:
            self._grammars[key] = grammar
            self._grammars.move_to_end(key)
            if len(self._grammars) > _KEPT_GRAMMARS:
                self._grammars.popitem(last=False)
        return grammar

    def _lead(self, prompt: str, primer: str) -> str:
        """The markup with which the prompt has already begun the reply."""
        dialect, block = self._dialect, self._dialect.block
        if block and self._left_open(prompt, block.start):
            return block.start
        start = dialect.answer_start
        if start and self._left_open(prompt, start):
            return start
        if dialect.harmony:
            header = prompt.rpartition(ASSISTANT)[2]
            if header.startswith(CHANNEL) and MESSAGE not in header:
                return header
        # An empty block is how templates turn thinking off.
        closed = "".join(block) if block and prompt.rstrip().endswith(block.end) else ""
        unmarked = primer and not primer.startswith(("<|", " to="))
        return closed + (start if unmarked else "")

    def _left_open(self, prompt: str, marker: str) -> bool:
        """Whether no markup follows the last `marker`, as it would one that a message spells."""
        _, found, rest = prompt.rpartition(marker)
        closers = self._dialect.block[:2] if self._dialect.block else ()
        return bool(found) and not any(text in rest for text in (*closers, *self._controls))

    def _vocabulary(self) -> Vocabulary:
        with self._building:
            if self._built is None:
                source = self._prompter.vocabulary
                self._built = Vocabulary(
                    source.tokenizer, source.eos_ids, self._width, self._controls
                )
            return self._built


def _callable(options: Options, tools: list[Tool]) -> Definitions:
    """The tools that the reply may call."""
    definitions, choice = definitions_of(tools), options.tool_choice
    if isinstance(choice, NamedTool):
        name = choice.function.name
        if name not in definitions:
            raise DriverError("tool_choice names a tool that is not in tools")
        return {name: definitions[name]}
    if choice == "required" and not definitions:
        raise DriverError('tool_choice "required" needs tools')
    return {} if choice == "none" else definitions
