"""Renders any conversation with one template: as it is if possible, or else folded to fit."""

from collections.abc import Iterator

from mlx_driver.utils.chat.calls.tools import definitions_of, filled_in, lesson, listing
from mlx_driver.utils.chat.conversation import folding
from mlx_driver.utils.chat.conversation.abilities import Abilities
from mlx_driver.utils.chat.conversation.entries import Entry
from mlx_driver.utils.chat.conversation.rendering import MalformedCall, Renderer
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.chat.escape import Escaper
from mlx_driver.utils.chat.template import Variables
from mlx_driver.utils.chat.traits import TemplateTraits, tag
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool


class Conversations:
    def __init__(self, traits: TemplateTraits, dialect: Dialect, escaper: Escaper) -> None:
        self._traits = traits
        self._dialect = dialect
        self._escaper = escaper
        self._renderer = Renderer(traits, dialect, escaper)
        self._abilities = {each: Abilities(self._renderer, each) for each in (False, True)}

    def render(
        self, entries: list[Entry], tools: list[Tool], generation_prompt: bool, variables: Variables
    ) -> str:
        """If no version renders, the error is the one for the conversation as it was sent."""
        errors = []
        for listed, told in self._tool_versions(tools, variables):
            abilities = self._abilities[bool(listed)]
            for version in folding.versions(_telling(entries, told), self._renderer, abilities):
                try:
                    return self._renderer.render(version, listed, generation_prompt, variables)
                except MalformedCall:
                    raise
                except DriverError as error:
                    errors.append(error)
                if len(errors) == 1 and listed and not self._lists(listed, variables):
                    break  # It is the tools that the template refuses.
        raise errors[0]

    def render_up_to_reply(
        self, entries: list[Entry], tools: list[Tool], variables: Variables
    ) -> str:
        """The prompt up to where the assistant's text starts, which can lie past the generation
        prompt: after a space, a channel's name or an empty block of reasoning."""
        reply = Entry("assistant", (tag(0),), index=len(entries))
        try:
            whole = self.render([*entries, reply], tools, False, variables)
        except DriverError:
            whole = ""
        head, found, _ = whole.rpartition(tag(0))
        return head if found else self.render(entries, tools, True, variables)

    def _tool_versions(
        self, tools: list[Tool], variables: Variables
    ) -> Iterator[tuple[list[Tool], list[str]]]:
        """The tools for the template, and paragraphs for the system message. Either lists them."""
        if not tools:
            yield [], []
            return
        definitions, data, dialect = definitions_of(tools), self._escaper.data, self._dialect
        if self._traits.listing:
            told = [] if dialect.knows_syntax else [lesson(dialect.syntax)]
            told = told or [""] * self._traits.lists_in_system
            yield data(list(map(self._wrapped, tools))), told
            if self._lists(filled := data(list(map(filled_in, definitions.values()))), variables):
                yield filled, told
        yield [], [self._escaper.text(listing(definitions)), lesson(dialect.syntax)]

    def _wrapped(self, tool: Tool) -> Tool:
        if "function" in tool or self._traits.takes_bare_tools:
            return tool
        return {"type": "function", "function": tool}

    def _lists(self, tools: list[Tool], variables: Variables) -> bool:
        roles = ["system"] * self._traits.lists_in_system + ["user"]
        try:
            self._renderer.render([Entry(role, ("a",)) for role in roles], tools, True, variables)
        except DriverError:
            return False
        return True


def _telling(entries: list[Entry], paragraphs: list[str]) -> list[Entry]:
    if not paragraphs:
        return entries
    told = Entry("system", ("\n\n".join(paragraphs),))
    if entries[0].role == "system":
        return [entries[0].followed_by(told), *entries[1:]]
    return [told, *entries]
