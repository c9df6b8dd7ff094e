"""Turns the text that the engine makes into a reply's reasoning, text and tool calls."""

import msgspec

from mlx_driver.backends.grammar import Plan
from mlx_driver.handlers.prompts import Prompt, primer_of
from mlx_driver.handlers.session import Language
from mlx_driver.utils.chat.markup import Part, joined
from mlx_driver.utils.protocol.events import (
    Candidate,
    Event,
    Finished,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    error_event,
)
from mlx_driver.utils.protocol.requests import FunctionCall, Message, MessageToolCall, PromptRequest

TAIL = 64  # Enough of a prompt's last tokens to see what its template left open.


class ReplyStream:
    """Stands between the engine and the host's reply.

    It ends the reply with an error if a finished answer or call is invalid. The engine then sees
    the reply as cancelled.
    """

    def __init__(self, reply: Reply, planned: Plan, request: PromptRequest, prompt: Prompt) -> None:
        self._reply = reply
        self._plan = planned
        self._parser = planned.parser()
        # Sent with the first text, so that an early error comes alone.
        self._primer = self._unsent = primer_of(request)
        self._verbatim = reply.verbatim or request.options.verbatim
        self._dropped = prompt.dropped
        self._parsed: list[Part] = []
        self.blocked = reply.blocked

    @property
    def cancelled(self) -> bool:
        return self._reply.cancelled or self._parser.error is not None

    @property
    def message(self) -> Message:
        """The reply so far, as a host would send it back in its history."""
        parts = self._parsed
        calls = [
            MessageToolCall(
                FunctionCall(part.name, msgspec.json.decode(msgspec.json.encode(part.arguments))),
                part.call_id,
            )
            for part in parts
            if isinstance(part, ToolCall)
        ]
        return Message(
            "assistant", joined(parts, Text), joined(parts, Reasoning) or None, calls or None
        )

    def send(self, event: Event) -> None:
        if isinstance(event, Text):
            self._text(event)
        elif isinstance(event, Finished):
            self._finish(event)
        else:
            self._reply.send(event)

    def _text(self, event: Text) -> None:
        text, self._unsent = self._unsent + event.text, ""
        parts = self._parser.feed(text)
        self._parsed += parts
        if self._verbatim:
            parts = [Text(text, event.logprobs)] if text or event.logprobs else []
        elif event.logprobs:
            last = parts.pop() if parts and isinstance(parts[-1], Text) else None
            parts.append(Text(last.text if isinstance(last, Text) else "", event.logprobs))
        self._pass_on(parts)

    def _finish(self, event: Finished) -> None:
        self._text(Text(""))
        parts = self._parser.finish(event.finish_reason == "stop" and event.stop_sequence is None)
        self._parsed += parts
        self._pass_on([] if self._verbatim else parts)
        if self._parser.called and event.finish_reason == "stop":
            event.finish_reason = "tool_calls"
        if event.candidates:
            for candidate in event.candidates:
                candidate.text = self._primer + candidate.text
            best, *others = event.candidates
            event.candidates = [best, *filter(self._is_valid, others)]
        event.dropped_messages = self._dropped
        if not self._parser.error:
            self._reply.send(event)

    def _pass_on(self, parts: list[Part]) -> None:
        for part in parts:
            self._reply.send(part)
        if self._parser.error:
            self._reply.send(error_event(self._parser.error))

    def _is_valid(self, candidate: Candidate) -> bool:
        parser = self._plan.parser()
        parser.feed(candidate.text)
        parser.finish(candidate.finish_reason == "stop")
        return parser.error is None


def plan(language: Language, request: PromptRequest, prompt: Prompt) -> Plan:
    primer = primer_of(request)
    # The tail must reach back past the primer, which has at most a token for each byte.
    tail = language.decode(prompt.ids[-TAIL - len(primer.encode()) :])
    return language.planner.plan(request, tail, primer)
