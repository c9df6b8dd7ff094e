"""The interactive chat: a line editor, and the commands that start with a slash."""

import difflib
import json
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from mlx_driver.commands.loading import cause
from mlx_driver.commands.run.talk import Talk
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import Stamp, reason, replacing
from mlx_driver.utils.log import note

HELP = """\
/system TEXT   set the system message; without TEXT, remove it
/image FILE    show an image with the next message
/clear         forget the conversation, but keep the system message
/save FILE     write the conversation as a JSON request
/bye           leave, as Ctrl-D does
/help          show this

Enter sends, and Alt-Enter starts a new line. Pasted lines are one message.
Up and Ctrl-R find earlier messages. Ctrl-C clears the line, or stops a reply.
To send a message that starts like a command, put a space before it."""
_COMMAND = re.compile(r"(/\w+)(?:\s+(.*))?", re.DOTALL)


def _history(path: Path | None) -> History:
    if not path:
        return InMemoryHistory()
    try:
        (path := path.expanduser()).touch(0o600)
    except OSError as error:
        raise DriverError(f"--history {path}: {reason(error)}") from None
    return FileHistory(path)


def _path(text: str) -> str:
    """A file that is dragged onto a terminal arrives quoted or escaped, as for a shell."""
    if not text:
        raise DriverError("this command needs a file's name")
    with suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            return words[0]
    return text


class Chat:
    def __init__(self, talk: Talk, history: Path | None) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._editor: PromptSession[str] = PromptSession(
            "> ",
            history=_history(history),
            key_bindings=keys,
            output=create_output(always_prefer_tty=True),
        )
        self._talk = talk
        self._saved: set[Stamp] = set()
        self._commands: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/image": self._image,
            "/clear": self._clear,
            "/save": self._save,
            "/bye": self._bye,
            "/help": lambda _: print(HELP, file=sys.stderr),
        }

    def run(self) -> None:
        note("type a message, or /help. Ctrl-C stops a reply, and Ctrl-D leaves.")
        with suppress(EOFError):
            while True:
                try:
                    self._obey(self._read())
                except DriverError as error:
                    note(cause(error))

    def _read(self) -> str:
        while True:
            with suppress(KeyboardInterrupt):
                if (line := self._editor.prompt()).strip():
                    return line

    def _obey(self, line: str) -> None:
        match = _COMMAND.fullmatch(line)
        if match and match[1] in self._commands:
            self._commands[match[1]]((match[2] or "").strip())
        elif match and "\n" not in line:
            near = difflib.get_close_matches(match[1], self._commands, 1) or ["/help"]
            raise DriverError(f"{match[1]} is not a command: try {near[0]}")
        else:
            self._talk.ask(line)

    def _system(self, text: str) -> None:
        self._talk.system = text
        note("the system message is set" if text else "there is no system message now")

    def _image(self, text: str) -> None:
        self._talk.attach(_path(text))
        note("the image goes with your next message")

    def _clear(self, _: str) -> None:
        self._talk.clear()
        note("the conversation is forgotten")

    def _save(self, text: str) -> None:
        """Only a file that this chat wrote, and that is unchanged since, is written over."""
        try:
            path = Path(_path(text)).expanduser().absolute()
            if not (path.exists() and Stamp.of(path) in self._saved):
                path.touch(0o600, exist_ok=False)
            with replacing(path) as file:
                request = json.dumps(self._talk.request(), ensure_ascii=False)
                file.write(request.encode(errors="replace") + b"\n")
            self._saved.add(Stamp.of(path))
        except (OSError, ValueError, RuntimeError) as error:
            raise DriverError(f"{text}: {reason(error)}") from None
        note(f"saved in {path}")

    def _bye(self, _: str) -> None:
        raise EOFError
