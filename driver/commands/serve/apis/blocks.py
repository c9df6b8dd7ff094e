"""A reply as the blocks that Anthropic's API and OpenAI's Responses both make of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mlx_driver.client import events
from mlx_driver.client.results import StreamEvent


@dataclass
class Block:
    """For a call, `text` is the JSON of its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    whole: bool = True  # A call is not, until the driver has read all of it.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Step = tuple[Literal["start", "piece", "stop"], Block]


class Blocks:
    """Each block starts, gets its pieces and stops before the next one starts."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    def feed(self, event: StreamEvent) -> Iterator[Step]:
        match event:
            case events.Text(text) | events.Reasoning(text) if text:
                kind: Literal["text", "reasoning"]
                kind = "text" if isinstance(event, events.Text) else "reasoning"
                yield from self._add(Block(len(self.all), kind), text)
            case events.ToolCallDelta(call_id, text, name):
                yield from self._add(Block(len(self.all), "call", call_id, name or "", False), text)
            case events.ToolCall(name, arguments, call_id):
                if not (self._open and self._open.call_id == call_id):
                    text = json.dumps(arguments, ensure_ascii=False)
                    yield from self._add(Block(len(self.all), "call", call_id, name), text)
                self.all[-1].whole = True
                yield from self.close()

    def close(self) -> Iterator[Step]:
        if block := self._open:
            self._open = None
            yield "stop", block

    def _add(self, fresh: Block, text: str) -> Iterator[Step]:
        block = self._open
        if not block or (block.kind, block.call_id) != (fresh.kind, fresh.call_id):
            yield from self.close()
            self.all.append(block := fresh)
            self._open = block
            yield "start", block
        if text:
            block.pieces.append(text)
            yield "piece", block
