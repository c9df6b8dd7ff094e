"""The reply to `capabilities`: what the vocabulary holds, and what the template accepts."""

from typing import Literal

from msgspec import Struct

from mlx_driver.utils.chat.host_format import ToolCallFormat
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.chat.special_tokens import (
    SpecialToken,
    SpecialTokenPair,
    SpecialTokens,
    special_tokens,
)
from mlx_driver.utils.chat.traits import TemplateTraits, tag, tags_in
from mlx_driver.utils.protocol.limits import LIMITS, Limits

ModelKind = Literal["lm", "vlm", "embedding", "reranker"]

_ROLES = ("system", "user", "assistant", "tool", "function")
_PREVIEW = {"system": "Answer briefly.", "user": "Hello!", "assistant": "Hello. How can I help?"}


class ChatTemplateInfo(Struct, omit_defaults=True):
    supported_roles: list[str]
    preview: str
    constraints: dict[str, bool]
    tool_call_format: ToolCallFormat | None = None


class ChatRestrictions(Struct, omit_defaults=True):
    single_system_at_start: bool = False
    max_system_messages: Literal[0, 1] | None = None
    alternating_turns: bool = False
    requires_user_last: bool = False
    allow_empty_messages: bool = True


class Description(Struct):
    special_tokens: SpecialTokens
    apply_chat_template: bool
    chat_template: ChatTemplateInfo | None = None
    chat_restrictions: ChatRestrictions | None = None


class Features(Struct, omit_defaults=True):
    apply_chat_template: bool
    vocab_size: int
    model_max_length: int
    chat_template: ChatTemplateInfo | None = None


class CapabilitiesResult(Struct, omit_defaults=True, kw_only=True):
    methods: list[str]
    model_kind: ModelKind
    special_tokens: SpecialTokens
    features: Features
    chat_restrictions: ChatRestrictions | None = None
    protocol_version: int
    limits: Limits


def capabilities(
    prompter: Prompter,
    *,
    methods: list[str],
    model_kind: ModelKind,
    model_max_length: int,
    protocol_version: int,
) -> CapabilitiesResult:
    description = describe(prompter)
    return CapabilitiesResult(
        methods=methods,
        model_kind=model_kind,
        special_tokens=description.special_tokens,
        features=Features(
            description.apply_chat_template,
            prompter.vocabulary.size,
            model_max_length,
            description.chat_template,
        ),
        chat_restrictions=description.chat_restrictions,
        protocol_version=protocol_version,
        limits=LIMITS,
    )


def describe(prompter: Prompter) -> Description:
    tokens = special_tokens(prompter.vocabulary)
    if prompter.vocabulary.template is None:
        return Description(tokens, apply_chat_template=False)
    calls = prompter.dialect.tool_call_format
    if calls and calls.call_start and calls.call_end:
        start, end = (SpecialToken(text, -1) for text in (calls.call_start, calls.call_end))
        tokens.setdefault("tool_call", SpecialTokenPair(start, end))
    traits = prompter.traits
    roles = [
        role
        for role in _ROLES
        if any(
            one.takes(role, parts=parts)
            for one in (traits, prompter.traits_with_tools)
            for parts in (False, True)
        )
    ]
    preview = traits.attempt([traits.turn(r, text) for r, text in _PREVIEW.items() if r in roles])
    info = ChatTemplateInfo(roles, preview, {}, calls)
    return Description(tokens, True, info, _restrictions(traits))


def _restrictions(traits: TemplateTraits) -> ChatRestrictions | None:
    def shows(*roles: str) -> bool:
        turns = [traits.turn(role, tag(n)) for n, role in enumerate(roles)]
        return len(tags_in(traits.attempt(turns))) == len(roles)

    if not shows("user"):
        return None
    second = shows("system", "system", "user")
    late = shows("user", "assistant", "system", "user") and shows("user", "system")
    found = ChatRestrictions(
        single_system_at_start=not (second and late),
        max_system_messages=0 if not shows("system", "user") else None if second else 1,
        alternating_turns=not shows("user", "user"),
        requires_user_last=not shows("user", "assistant"),
        allow_empty_messages=bool(traits.attempt([traits.turn("user", "")])),
    )
    return None if found == ChatRestrictions() else found
