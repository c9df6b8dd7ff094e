"""Messages to a prompt string, and a prompt string to token ids.

Every conversation goes through both steps, so `chat` and `render` followed by `generate` agree.
"""

import json

from msgspec.structs import replace

from mlx_driver.utils.chat.calls.known import CHANNEL
from mlx_driver.utils.chat.controls import control_tokens
from mlx_driver.utils.chat.conversation.conversations import Conversations
from mlx_driver.utils.chat.conversation.entries import entries_of, parts_of
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.chat.encoder import Encoder
from mlx_driver.utils.chat.escape import Escaper
from mlx_driver.utils.chat.markup import Expected, MarkupParser, joined
from mlx_driver.utils.chat.template import ChatTemplate, Variables
from mlx_driver.utils.chat.thinking import thinking_variables
from mlx_driver.utils.chat.traits import TemplateTraits
from mlx_driver.utils.chat.turns import Turns, text_after
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reasoning, Text
from mlx_driver.utils.protocol.requests import (
    ConversationRequest,
    Message,
    PromptRequest,
    TextPart,
    Tokenize,
)

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Prompter:
    """Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.traits = self.traits_with_tools = TemplateTraits(ChatTemplate(vocabulary, "default"))
        if "tool_use" in vocabulary.templates:
            self.traits_with_tools = TemplateTraits(ChatTemplate(vocabulary, "tool_use"))
        self.dialect = dialect = Dialect(vocabulary, self.traits_with_tools)

        source = "\n".join(vocabulary.templates.values())
        written = [text_after(self.traits, role) for role in ("user", "assistant")]
        written += [*dialect.wrappers, *(dialect.block or ())]
        self.controls = control_tokens(vocabulary, dialect.markers, "\n".join([source, *written]))
        self._turns = Turns(vocabulary, self.traits, self.controls)
        markers = "\n".join(dialect.markers)
        self._markers = {token for token in self.controls if token in markers}
        self._markers -= self._turns.delimiters
        self._escaper = Escaper(self.controls, self._markers, source)
        self._encoder = Encoder(vocabulary, self.controls, self._escaper)
        self._conversations = {
            traits: Conversations(traits, dialect, self._escaper)
            for traits in {self.traits, self.traits_with_tools}
        }

    def render(
        self,
        request: ConversationRequest | Tokenize,
        *,
        generation_prompt: bool,
        primer: str = "",
        limit: int | None = None,
    ) -> str:
        """The prompt for a request. With a `limit` in tokens, far longer ones are refused early."""
        messages = request.messages or []
        self._encoder.refuse_overflow("".join([*map(self._lasting_text, messages), primer]), limit)

        traits = self.traits_with_tools if request.tools else self.traits
        conversations, variables = self._conversations[traits], self._variables(request, traits)
        entries = entries_of(list(map(self._without_channels, messages)), self._escaper)
        try:
            if not primer:
                text = conversations.render(entries, request.tools, generation_prompt, variables)
                return self._escaper.settle(text)
            head = conversations.render_up_to_reply(entries, request.tools, variables)
        except RecursionError as error:
            raise DriverError("tool call arguments are nested too deeply") from error
        head = self._without_repeated_marker(head, primer)
        return self._escaper.settle(head + self._escaper.text(primer, models_side=True))

    def encode(self, prompt: str, limit: int | None = None) -> list[int]:
        """Tokenize a rendered or caller-made prompt. `limit` is as for `render`."""
        self._encoder.refuse_overflow(prompt, limit)
        return self._encoder.encode(prompt)

    def escape(self, text: str) -> str:
        """`text` as part of a prompt in which it holds no control token."""
        return self._escaper.settle(self._escaper.text(text))

    def count(self, text: str) -> int:
        """How many tokens `text` has on its own. Counts are remembered, as hosts resend texts."""
        return self._encoder.count(text)

    def least_tokens(self, message: Message) -> int:
        """The tokens of a message's own words and calls, which no template leaves out."""
        calls = [call.function.arguments for call in message.tool_calls or ()]
        written = [c if isinstance(c, str) else json.dumps(c, ensure_ascii=False) for c in calls]
        return self.count("".join([self._lasting_text(message), *written]))

    def marks(self, ids: list[int]) -> list[int]:
        """Prefix lengths at which state that cannot be trimmed is worth saving, ascending."""
        return self._turns.marks(ids)

    def _lasting_text(self, message: Message) -> str:
        """A message's text, less the reasoning that a template may cut out of it."""
        text = "".join(part.text for part in parts_of(message) if isinstance(part, TextPart))
        if message.role == "assistant" and self.dialect.block:
            return text.rpartition(self.dialect.block.end)[2]
        return text

    def _without_channels(self, message: Message) -> Message:
        """A plain reply in harmony keeps its channels, which that template refuses in history."""
        text = message.content if message.role == "assistant" else None
        if not (self.dialect.harmony and isinstance(text, str) and CHANNEL in text):
            return message
        parser = MarkupParser(self.dialect, Expected())
        parts = [*parser.feed(text), *parser.finish()]
        reasoning = message.reasoning_content or joined(parts, Reasoning) or None
        return replace(message, content=joined(parts, Text), reasoning_content=reasoning)

    def _variables(self, request: PromptRequest, traits: TemplateTraits) -> Variables:
        for name in (*_OWN_VARIABLES, *self.vocabulary.named_tokens):
            if name in request.options.template_args:
                raise DriverError(f"options.template_args cannot set {name}")
        variables = thinking_variables(request, traits.template)
        return {name: self._escaper.data(value, names=False) for name, value in variables.items()}

    def _without_repeated_marker(self, head: str, primer: str) -> str:
        """A primer that opens with a marker, such as <think>, takes over from the template's."""
        turn = max((head.rfind(token) for token in self._turns.delimiters), default=-1)
        for marker in self._markers:
            if turn >= 0 and primer.startswith(marker) and (at := head.find(marker, turn)) >= 0:
                return head[:at]
        return head
