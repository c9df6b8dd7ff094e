"""Which messages `drop_oldest` leaves out of a conversation that has outgrown the context.

A host resends its whole history, and dropping one more turn each time would change the start of
every prompt. So the cuts lie at fixed distances from the history's start, half a context apart,
and a conversation keeps to one cut until it has filled the context again.
"""

import json
from collections.abc import Callable, Iterator
from itertools import accumulate, takewhile

from msgspec.structs import replace

from mlx_driver.utils.chat.conversation.entries import SYSTEM_ROLES, parts_of
from mlx_driver.utils.protocol.requests import (
    ConversationRequest,
    ImagePart,
    Message,
    ToolResultPart,
)

# Templates spend at least about this many tokens on a message's role and delimiters.
_MARKUP = 3


def cuts(
    request: ConversationRequest,
    context: int,
    count_text: Callable[[str], int],
    count_message: Callable[[Message], int],
) -> Iterator[list[int]]:
    """The indices of the messages to keep at each cut that may fit, from the most to the fewest."""
    messages = request.messages
    sizes = [count_message(message) + _MARKUP for message in messages]
    leading = len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages)))
    fixed = sum(sizes[:leading]) + count_text(json.dumps(request.tools, ensure_ascii=False))
    stride = max((context - fixed) // 2, 1)
    before = [0, *accumulate(sizes)]

    turns = [n for n, message in enumerate(messages) if _asks(message)]
    latest = max(turns, default=-1)
    # An agent's one turn can outgrow the context too. It then loses its oldest calls and results.
    steps = [
        n
        for n in range(latest + 2, len(messages))
        if messages[n].role == "assistant" and not messages[n - 1].tool_calls
    ]
    places, last_stride = [0], 0
    for place in (*turns, *steps):
        if (reached := (before[place] - before[leading]) // stride) > last_stride or (
            place in (latest, *steps[-1:])
        ):
            places.append(place)
            last_stride = reached
    for place in places:
        if before[-1] - before[place] < context or place == places[-1]:
            yield [
                n
                for n, message in enumerate(messages)
                if n >= place or n == latest or message.role in SYSTEM_ROLES
            ]


def keeping(request: ConversationRequest, kept: list[int]) -> ConversationRequest:
    """`request` with only these messages, and only their images."""
    owners = [
        n
        for n, message in enumerate(request.messages if request.images else ())
        for part in parts_of(message)
        if isinstance(part, ImagePart)
    ]
    images = request.images
    if len(owners) == len(images):  # A mismatch is reported when the images are placed.
        wanted = set(kept)
        images = [image for image, owner in zip(images, owners, strict=True) if owner in wanted]
    return replace(request, messages=[request.messages[n] for n in kept], images=images)


def _asks(message: Message) -> bool:
    """Whether a turn starts here. A user message that carries a tool's result continues one."""
    parts = message.content if isinstance(message.content, list) else []
    return message.role == "user" and not any(isinstance(p, ToolResultPart) for p in parts)
