"""How a model marks its reasoning, its answer and its tool calls."""

from functools import cached_property
from typing import NamedTuple

from mlx_driver.utils.chat.call_learning import learn_syntax
from mlx_driver.utils.chat.calls import known
from mlx_driver.utils.chat.calls.known import CHANNEL, MESSAGE
from mlx_driver.utils.chat.calls.syntax import CallSyntax
from mlx_driver.utils.chat.host_format import host_format, host_markers
from mlx_driver.utils.chat.samples import THOUGHT, WORDS, Samples
from mlx_driver.utils.chat.traits import TemplateTraits
from mlx_driver.utils.chat.vocabulary import Vocabulary


class Block(NamedTuple):
    """How reasoning opens and closes, and what separates it from the answer."""

    start: str
    end: str
    gap: str = ""


class _Layout(NamedTuple):
    block: Block | None
    answer_start: str = ""
    # Other markup that is no part of the answer.
    others: tuple[str, ...] = ()


ASSISTANT = "<|start|>assistant"
_HARMONY = _Layout(
    Block(f"{CHANNEL}analysis{MESSAGE}", "<|end|>", ASSISTANT),
    f"{CHANNEL}final{MESSAGE}",
    ("<|end|>", "<|return|>", "<|call|>", MESSAGE),
)
_XTML = _Layout(
    Block("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "<|open|>response<|sep|>",
    ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
_XTML_TOKENS = {"<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"}
# Many templates never render reasoning, so its usual markers are looked for first.
_BLOCKS = (
    Block("<think>", "</think>", "\n\n"),
    Block("<longcat_think>", "</longcat_think>"),
    Block("<|think:start|>", "<|think:end|>"),
    Block("<seed:think>", "</seed:think>"),
    Block("[THINK]", "[/THINK]"),
    Block("<|thinking|>", "</thinking>"),
)
_GEMMA = Block("<|channel>thought", "<channel|>")


class Dialect:
    def __init__(self, vocabulary: Vocabulary, traits: TemplateTraits) -> None:
        """`traits` are those of the template that serves requests with tools."""
        self.samples = Samples(vocabulary, traits)
        self._source = source = vocabulary.template or ""
        added = self.samples.added
        declared = vocabulary.config.get("tool_parser_type")
        self._declared = declared if isinstance(declared, str) else ""
        self.tool_call_format = host_format(source, added, self._declared)
        self.harmony = CHANNEL in source

        shown = self._learn_layout()
        layout = _HARMONY if self.harmony else _XTML if added >= _XTML_TOKENS else shown
        self.block = layout.block
        # The markup that the model writes ahead of its answer.
        self.answer_start = layout.answer_start
        gap = layout.block.gap.strip() if layout.block else ""
        self.wrappers = tuple(filter(None, (layout.answer_start, gap, *layout.others)))
        # Models that never think often share a vocabulary with ones that do, but not a template.
        self.reasons = layout.block is not None and (
            layout is not shown
            or THOUGHT in self.samples.thoughtful
            or any(marker in source for marker in layout.block[:2])
        )

    @cached_property
    def markers(self) -> frozenset[str]:
        """What system and assistant text may carry. None of it starts or ends a turn."""
        samples = self.samples
        markers = host_markers(self._source, samples.added, self._declared)
        if self.block in (*_BLOCKS, _GEMMA, _XTML.block):
            markers |= set(self.block[:2] if self.block else ())
        call = samples.before_eos(samples.own_part(samples.thoughtful_call))
        markers |= {tag for tag in samples.tags(call) if tag not in samples.ordinary}
        return frozenset(markers - set(_HARMONY.others[:-1]))

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        samples, traits = self.samples, self.samples.traits
        if self.harmony:
            return known.HARMONY
        if traits.calls and (
            learned := learn_syntax(samples, self.block.end if self.block else "")
        ):
            return known.with_habits(learned, samples.added)
        if traits.listing and not traits.calls:
            return known.announced(traits.listing, self._source, samples.added, self._declared)
        return None

    @property
    def knows_syntax(self) -> bool:
        """Whether the model has a syntax of its own. If not, the prompt teaches it one."""
        return self._own_syntax is not None

    @property
    def syntax(self) -> CallSyntax:
        return self._own_syntax or known.TAGGED_JSON

    def _learn_layout(self) -> _Layout:
        samples = self.samples
        block = self._learn_block()
        before, after = samples.plain
        lead = before[len(samples.common_start(before, samples.prompt)) :]
        if block:
            lead = lead.rpartition(block.end)[2].rpartition(block.start)[2]
        # Only a tag at the end of the lead is sure to be markup that the model writes.
        marked = samples.tags(lead) and lead.endswith(">") and lead not in samples.prompt
        start = lead.lstrip("\n") if marked else ""
        if block and THOUGHT in samples.thoughtful and block not in (*_BLOCKS, _GEMMA):
            gap = (
                samples.thoughtful.partition(THOUGHT)[2].partition(block.end)[2].partition(WORDS)[0]
            )
            block = block._replace(gap=gap.removesuffix(start))
        # A tag that the model writes between its words and its EOS.
        ending = samples.before_eos(after)
        others = samples.tags(ending)[:1] if start or ending != after else []
        return _Layout(block, start, tuple(others))

    def _learn_block(self) -> Block | None:
        samples = self.samples
        named = [block for block in _BLOCKS if any(m in self._source for m in block[:2])]
        if "<channel|>" in samples.added:
            named.append(_GEMMA)
        shown = samples.thoughtful if THOUGHT in samples.thoughtful else samples.thoughtful_call
        before, thought, rest = shown.partition(THOUGHT)
        ends = samples.tags(rest.partition(WORDS)[0])
        if thought and ends and ends[0] not in (block.end for block in named):
            own = samples.own_part(before).strip("\n")
            start = own if samples.tags(own) else "".join(samples.units(before.rstrip())[-1:])
            if samples.tags(start):
                return Block(start, ends[0])
        held = (block for block in _BLOCKS if samples.added >= set(block[:2]))
        return next(iter(named), None) or next(held, None)
