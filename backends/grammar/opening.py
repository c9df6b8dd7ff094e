"""Notices where a free reply opens a tool call, as the markup parser does."""

from collections.abc import Collection
from typing import NamedTuple

from mlx_driver.utils.chat.calls.pattern import Undecided, match
from mlx_driver.utils.chat.calls.reader import name_choices
from mlx_driver.utils.chat.dialect import Dialect


class Seen(NamedTuple):
    """What must be remembered of the reply so far."""

    # Its last bytes, in which a marker may have begun.
    recent: bytes = b""
    # All of the current message, for as long as that may be the start of a call with no marker.
    message: bytes | None = b""


class Openings:
    def __init__(self, dialect: Dialect, names: Collection[str]) -> None:
        syntax = dialect.syntax
        self._marked = [each.pattern.encode() for each in syntax.triggers if not each.anchored]
        self._anchored = [syntax.loosen(each.pattern) for each in syntax.triggers if each.anchored]
        self._choices = name_choices(list(names))
        # The markup after which a message starts.
        self._starts = [wrapper.encode() for wrapper in dialect.wrappers if self._anchored]
        self._kept = max(map(len, [*self._marked, *self._starts]), default=0)

    def after(self, seen: Seen, piece: bytes) -> Seen | bytes:
        """What to remember once `piece` is added, or else the text of the call that it opens."""
        text = seen.recent + piece
        message = None if seen.message is None else seen.message + piece
        for marker in self._marked:
            if (at := text.find(marker)) >= 0:
                return text[at:]
        for marker in self._starts:
            if marker in text:
                text = message = text.rpartition(marker)[2]
        if message is not None:
            written, undecided = message.decode(errors="ignore"), False
            for pattern in self._anchored:
                if match(pattern, written, 0, self._choices, final=True):
                    return message.lstrip()
                try:
                    match(pattern, written, 0, self._choices, final=False)
                except Undecided:
                    undecided = True
            message = message if undecided else None
        return Seen(text[-self._kept :] if self._kept else b"", message)
