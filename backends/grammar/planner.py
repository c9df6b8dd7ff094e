"""Decides, before any output, how a request's reply is constrained and parsed."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec
from tokenizers import Tokenizer

from mlx_driver.backends.grammar.compiled import Grammar
from mlx_driver.backends.grammar.constraint import Constraint, Rules
from mlx_driver.backends.grammar.tool_parsers import Functions, functions_of, read_calls
from mlx_driver.backends.grammar.vocabulary import Vocabulary
from mlx_driver.utils.chat.dialect import ASSISTANT, CHANNEL, JSON_TOOLS, MESSAGE, Dialect
from mlx_driver.utils.chat.markup import MarkupParser
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import NamedTool, Options, ResponseFormat, TextFormat, Tool

_KEPT_GRAMMARS = 32


@dataclass(frozen=True)
class Plan:
    # For one sequence, already past the primer. Copy it for each further one.
    constraint: Constraint | None
    parser: Callable[[], MarkupParser]


class Planner:
    """One model's planner. Any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        width: int,
        dialect: Dialect,
        controls: dict[str, int],
    ) -> None:
        """`width` is that of the logits. `controls` are the tokens that are markup, not text."""
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._width = width
        self._dialect = dialect
        self._controls = controls
        self._lock = threading.RLock()
        self._built: Vocabulary | None = None
        self._grammars: OrderedDict[bytes, Grammar] = OrderedDict()

    def instructions(self, options: Options, tools: list[Tool]) -> str | None:
        """System text that stands in for a template's description of the tools."""
        if self._dialect.knows_tools:
            return None
        functions = _callable(options, tools)
        if not functions:
            return None
        listing = "\n".join(json.dumps(f, ensure_ascii=False) for f in functions_of(tools).values())
        return (
            f"You can call these tools:\n{listing}\n\n"
            "To call a tool, reply in exactly this form:\n"
            f'{JSON_TOOLS.start}\n{{"name": "tool name", "arguments": {{"parameter": "value"}}}}\n'
            f"{JSON_TOOLS.end}\n"
            "The result comes in the next message. When you need no tool, answer in plain text."
        )

    def plan(self, options: Options, tools: list[Tool], prompt_tail: str, primer: str) -> Plan:
        dialect = self._dialect
        functions = _callable(options, tools)
        must_call = options.tool_choice not in ("auto", "none")
        answer = options.response_format
        if must_call or isinstance(answer, TextFormat):
            answer = None
        lead = self._lead(prompt_tail.removesuffix(primer), primer)
        budget = options.max_reasoning_tokens if dialect.block else None
        if answer or must_call:
            return self._bound(answer, functions, budget, lead, primer)

        constraint = None
        call_token = self._controls.get(dialect.call_start) if tools and not functions else None
        trigger = self._trigger(functions)
        if budget is not None or call_token is not None or trigger:
            banned = () if call_token is None else (call_token,)
            rules = Rules(self._vocabulary(), None, dialect.block, budget, banned, trigger)
            constraint = Constraint(rules)
            constraint.prime(lead + primer)
        reader = partial(read_calls, dialect, functions) if functions else None
        return Plan(constraint, partial(MarkupParser, dialect, reader, lead=lead))

    def _trigger(self, functions: Functions) -> tuple[str, Grammar] | None:
        """A model that knows calls only from `instructions` is held to them once it opens one."""
        if not functions or self._dialect.knows_tools:
            return None
        try:
            return self._dialect.call_start, self._grammar(None, functions, False)
        except DriverError:
            return None  # tool_choice "auto" promises nothing of the arguments, so it refuses none.

    def _bound(
        self,
        answer: ResponseFormat | None,
        functions: Functions,
        budget: int | None,
        lead: str,
        primer: str,
    ) -> Plan:
        dialect, block = self._dialect, self._dialect.block
        begun = block is not None and (lead + primer).startswith(block.start)
        for any_layout in (False, True):
            grammar = self._grammar(answer, functions, any_layout)
            thinks = begun or (grammar.may_think and (dialect.reasons or budget is not None))
            rules = Rules(self._vocabulary(), grammar, block if thinks else None, budget)
            constraint = Constraint(rules)
            if constraint.prime(lead + primer):
                reader = grammar.read_calls if functions else None
                parser = partial(
                    MarkupParser, dialect, reader, lead=lead, bound=True, thinks=thinks
                )
                return Plan(constraint, parser)
        wanted = "an answer in response_format" if answer else "the call that tool_choice requires"
        raise DriverError(f"the primer is not the start of {wanted}")

    def _grammar(self, answer: ResponseFormat | None, functions: Functions, loose: bool) -> Grammar:
        subject = " and ".join(["response_format"] * bool(answer) + ["tools"] * bool(functions))
        schemas = {name: function["parameters"] for name, function in functions.items()}
        key = msgspec.json.encode([answer, schemas, loose])
        enforce("schema_bytes", len(key), subject)
        with self._lock:
            if key not in self._grammars:
                try:
                    grammar = Grammar(self._vocabulary(), self._dialect, answer, functions, loose)
                except DriverError as error:
                    raise DriverError(f"{subject}: {error}", error.code) from error
                self._grammars[key] = grammar
                if len(self._grammars) > _KEPT_GRAMMARS:
                    self._grammars.popitem(last=False)
            self._grammars.move_to_end(key)
            return self._grammars[key]

    def _lead(self, prompt: str, primer: str) -> str:
        """The markup with which the prompt has already begun the reply."""
        dialect, block = self._dialect, self._dialect.block
        if block is None:
            return ""
        if self._left_open(prompt, block.start):
            return block.start
        start = dialect.answer_start
        if start and self._left_open(prompt, start):
            return start
        if dialect.harmony:
            header = prompt.rpartition(ASSISTANT)[2]
            if header.startswith(CHANNEL) and MESSAGE not in header:
                return header
        # An empty block is how templates turn thinking off.
        closed = "".join(block) if prompt.rstrip().endswith(block.end) else ""
        unmarked = primer and not primer.startswith(("<|", " to="))
        return closed + (start if unmarked else "")

    def _left_open(self, prompt: str, marker: str) -> bool:
        """Whether no markup follows the last `marker`, as it would one that a message spells."""
        _, found, rest = prompt.rpartition(marker)
        closers = self._dialect.thinking or ()
        return bool(found) and not any(text in rest for text in (*closers, *self._controls))

    def _vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._built is None:
                self._built = Vocabulary(
                    self._tokenizer, self._eos_ids, self._width, self._controls
                )
            return self._built


def _callable(options: Options, tools: list[Tool]) -> Functions:
    """The tools that the reply may call."""
    functions, choice = functions_of(tools), options.tool_choice
    if isinstance(choice, NamedTool):
        name = choice.function.name
        if name not in functions:
            raise DriverError("tool_choice names a tool that is not in tools")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise DriverError('tool_choice "required" needs tools')
    return {} if choice == "none" else functions
