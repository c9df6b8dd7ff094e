"""Turns the text that the engine makes into a reply's reasoning, text and tool calls."""

import os

from msgspec.structs import replace

from mlx_driver.backends.grammar import Plan
from mlx_driver.handlers.prompts import Prompt, primer_of
from mlx_driver.handlers.session import Language
from mlx_driver.utils import log
from mlx_driver.utils.chat.markup import MarkupParser, Part
from mlx_driver.utils.protocol.events import Event, Finished, Reasoning, Reply, Text, ToolCall
from mlx_driver.utils.protocol.requests import FunctionCall, Message, MessageToolCall, PromptRequest

TAIL = 64  # Enough of a prompt's last tokens to see what its template left open.


class ReplyStream:
    """Stands between the engine and the host's reply."""

    def __init__(
        self, reply: Reply, parser: MarkupParser, primer: str, uncounted: int, drafted: bool
    ) -> None:
        self._reply = reply
        self._parser = parser
        self._primer = primer  # Sent with the first text, so that an early error comes alone.
        self._uncounted = uncounted
        self._drafted = drafted
        self._parsed: list[Part] = []
        self.tagged = reply.tagged
        self.blocked = reply.blocked

    @property
    def cancelled(self) -> bool:
        return self._reply.cancelled

    @property
    def message(self) -> Message:
        """The reply so far, as a host would send it back in its history."""

        def joined(kind: type[Reasoning | Text]) -> str:
            return "".join(part.text for part in self._parsed if isinstance(part, kind))

        calls = [
            MessageToolCall(FunctionCall(part.name, part.arguments), part.call_id)
            for part in self._parsed
            if isinstance(part, ToolCall)
        ]
        return Message("assistant", joined(Text), joined(Reasoning) or None, calls or None)

    def send(self, event: Event) -> None:
        if isinstance(event, Text):
            self._text(event)
        elif isinstance(event, Finished):
            self._finish(event)
        else:
            self._reply.send(event)

    def _text(self, event: Text) -> None:
        text, self._primer = self._primer + event.text, ""
        parts = self._parser.feed(text)
        self._parsed += parts
        if not self.tagged:
            parts = [Text(text)]
        elif event.logprobs:
            last = parts.pop() if parts and isinstance(parts[-1], Text) else None
            parts.append(Text(last.text if isinstance(last, Text) else "", event.logprobs))
        for part in parts:
            self._reply.send(part)

    def _finish(self, event: Finished) -> None:
        for candidate in event.candidates or ():
            candidate.text = self._primer + candidate.text
        self._text(Text(""))
        for part in self._parser.finish():
            self._parsed.append(part)
            if self.tagged:
                self._reply.send(part)
        if self._parser.called and event.finish_reason == "stop":
            event.finish_reason = "tool_calls"
        if self._drafted and not os.environ.get("MLX_NO_STATS"):
            log.note(
                f"accepted {event.accepted_tokens} of {event.draft_tokens} drafted tokens;"
                f" {event.generation_tokens} tokens in {event.decode_steps} decode steps"
            )
        self._reply.send(
            replace(event, prompt_tokens=max(event.prompt_tokens - self._uncounted, 0))
        )


def plan(language: Language, request: PromptRequest, prompt: Prompt) -> Plan:
    primer = primer_of(request)
    # The tail must reach back past the primer, which has at most a token for each byte.
    tail = language.decode(prompt.ids[-TAIL - len(primer.encode()) :])
    return language.planner.plan(request.options, request.tools, tail, primer)
