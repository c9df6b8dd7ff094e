"""From a request to the tokens that the model will read."""

from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from mlx_driver.backends.model.media import Media
from mlx_driver.handlers.session import Language
from mlx_driver.utils import log
from mlx_driver.utils.chat.conversation import overflow
from mlx_driver.utils.errors import ContextOverflow, DriverError
from mlx_driver.utils.protocol.requests import (
    Chat,
    ConversationRequest,
    Generate,
    Message,
    PromptRequest,
    Tokenize,
)


class Prompt(NamedTuple):
    ids: list[int]
    marks: list[int]
    media: Media | None
    # How many messages `drop_oldest` left out. None unless the request asked for that.
    dropped: int | None = None


def primer_of(request: PromptRequest) -> str:
    return request.primer or request.options.primer


def render(language: Language, request: ConversationRequest | Tokenize, *, for_reply: bool) -> str:
    primer = primer_of(request) if for_reply else ""
    # Hosts count tokens to learn whether a conversation still fits, so tokenize takes any length.
    limit = None if isinstance(request, Tokenize) else language.checkpoint.context_length
    return language.prompter.render(
        request, generation_prompt=for_reply, primer=primer, limit=limit
    )


def with_images(
    language: Language, request: PromptRequest, prompt: str | list[int], limit: int | None
) -> tuple[list[int], Media | None]:
    """The prompt's ids, which include those of the request's images."""
    if request.images:
        if not language.placer:
            raise DriverError("images: this model takes text only", "unsupported")
        return language.placer.result().encode(prompt, request, limit)
    if isinstance(prompt, list):
        return prompt, None
    # Hosts leave the images out of every request that generates nothing.
    if language.placer and isinstance(request, Chat | Generate):
        language.placer.result().check_count(prompt, [])
    return language.prompter.encode(prompt, limit), None


def _refuse_spare_tokens(language: Language, ids: list[int], media: Media | None) -> None:
    """A tokenizer may have tokens past the embedding. Only an image's are never looked up there."""
    config, rows = language.checkpoint.config, language.checkpoint.embedding_rows
    image_id = config.get("image_token_id", config.get("image_token_index"))
    for at, token in enumerate(ids):
        if token >= rows and not (media and (token == image_id or media.runs_alone(at, [token]))):
            raise DriverError(f"prompt: the model has no embedding for its token {token}")


def encode(language: Language, request: PromptRequest, prompt: str | list[int]) -> Prompt:
    """The prompt, checked against the vocabulary and the context, with room for one more token."""
    context, rows = language.checkpoint.context_length, language.checkpoint.embedding_rows
    log.debug(f"prompt: {prompt!r}")
    if isinstance(prompt, list) and prompt and not 0 <= min(prompt) <= max(prompt) < rows:
        raise DriverError(f"prompt: token ids must be from 0 to {rows - 1}")
    ids, media = with_images(language, request, prompt, context)
    if not ids:
        raise DriverError("prompt: it holds no tokens")
    if max(ids) >= rows:
        _refuse_spare_tokens(language, ids, media)
    if len(ids) >= context:
        raise ContextOverflow(len(ids), context)
    if language.placer and not media:
        media = language.placer.result().for_text(ids, request)
    return Prompt(ids, language.prompter.marks(ids), media)


class Fitted(NamedTuple):
    text: str
    prompt: Prompt


def fit(language: Language, request: ConversationRequest, *, for_reply: bool) -> Fitted:
    """Render and encode a conversation, under its `options.overflow`."""

    if request.options.overflow == "error":
        text = render(language, request, for_reply=for_reply)
        return Fitted(text, encode(language, request, text))

    def attempt(kept: list[int]) -> Fitted:
        rest = overflow.keeping(request, kept)
        text = render(language, rest, for_reply=for_reply)
        dropped = len(request.messages) - len(kept)
        return Fitted(text, encode(language, rest, text)._replace(dropped=dropped))

    context, prompter = language.checkpoint.context_length, language.prompter
    room = min(request.options.max_tokens or context // 8, context // 2)
    *wider, narrowest = overflow.cuts(request, context, prompter.count, prompter.least_tokens)
    for kept in wider:
        with suppress(ContextOverflow):
            fitted = attempt(kept)
            if len(fitted.prompt.ids) + room <= context:
                return fitted
    return attempt(narrowest)


def next_prefix(language: Language, request: ConversationRequest, reply: Message) -> Prompt | None:
    """What the next turn's prompt will begin with, if the host sends `reply` back as it got it.

    That turn is taken to be the calls' results, or else a user's message. None if it cannot render.
    """

    def turn(text: str) -> Prompt:
        results = [
            Message("tool", text, tool_call_id=call.id, name=call.function.name)
            for call in reply.tool_calls or ()
        ]
        messages = [*request.messages, reply, *(results or [Message("user", text)])]
        options = replace(request.options, primer="")
        following = replace(request, messages=messages, primer="", options=options)
        return fit(language, following, for_reply=True).prompt

    try:
        # Tokens can join the markup to the start of a text, so these start as texts often do.
        first, *others = map(turn, ("Yes", '{"a": 1}', "\n1"))
    except DriverError:
        return None
    if first.media and first.media.sealed:
        return None
    columns = zip(first.ids, *(other.ids for other in others), strict=False)
    length = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
    marks = [mark for mark in first.marks if mark < length]
    return Prompt(first.ids[:length], marks, first.media)
