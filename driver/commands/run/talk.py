"""A conversation's state, and one turn of it."""

import argparse
from pathlib import Path
from typing import Any

from mlx_driver.client import DriverError, Message, Model, Result, Stream
from mlx_driver.client.messages import encode_conversation, encode_image, history
from mlx_driver.commands.run.display import Display
from mlx_driver.commands.sampling import options_from
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note
from mlx_driver.utils.protocol.limits import LIMITS, enforce


class Talk:
    def __init__(self, model: Model, args: argparse.Namespace) -> None:
        described = model.capabilities()
        self.system: str | None = args.system
        self._model = model
        self._args = args
        self._sees = described["model_kind"] == "vlm"
        self._raw = args.raw or not described["features"]["apply_chat_template"]
        self._turns: list[Message] = []
        self._attached: list[str] = []
        self._dropped = 0

    def clear(self) -> None:
        self._turns, self._attached, self._dropped = [], [], 0

    def attach(self, source: str) -> None:
        """The file is read now, so that a chat goes on when it is moved or changed."""
        if not self._sees:
            raise DriverError("this model takes text only", "unsupported")
        if source.startswith("data:"):
            self._attached.append(source)
            return
        try:
            with Path(source).expanduser().open("rb") as file:
                data = file.read(LIMITS.image_bytes + 1)
        except (OSError, ValueError, RuntimeError) as error:
            raise DriverError(f"{source}: {reason(error)}", "io_error") from None
        enforce("image_bytes", len(data), source)
        self._attached.append(encode_image(data))

    def request(self) -> dict[str, Any]:
        """The conversation so far, as the driver and `batch` take it."""
        return {"method": "chat", **encode_conversation(self._messages(), None)}

    def ask(self, prompt: str) -> bool:
        """Show the reply as it comes. False if Ctrl-C stopped it; what was made stays said."""
        images, self._attached = self._attached, []
        turn = history(prompt, images)
        stream = self._start(prompt, images, turn)
        display = Display(whole=self._args.json, streams=(self._args.n or 1) == 1)
        try:
            for event in stream.events():
                display.show(event)
        except KeyboardInterrupt:
            stream.cancel()
        finally:
            display.end_line()
        result = self._result(stream)
        display.finish(result)
        if not self._raw:
            self._turns += [*turn, result.message]
        if (dropped := result.usage.dropped_messages or 0) > self._dropped:
            note(f"the context is full: the model no longer sees the oldest {dropped} messages")
        self._dropped = dropped
        return result.finish_reason != "cancelled"

    def _messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self._turns

    def _start(self, prompt: str, images: list[str], turn: list[Message]) -> Stream[Any]:
        options, schema = options_from(self._args), self._args.schema
        if self._raw:
            text = f"{self.system}\n\n{prompt}" if self.system else prompt
            return self._model.stream_completion(text, schema=schema, images=images, **options)
        messages = self._messages() + turn
        return self._model.stream(messages, schema=schema, overflow="drop_oldest", **options)

    @staticmethod
    def _result(stream: Stream[Any]) -> Result[Any]:
        try:
            return stream.result()
        except DriverError as error:
            # Under a schema a stopped reply is an error to a program, but not to who stopped it.
            if isinstance(error.partial, Result) and error.partial.finish_reason == "cancelled":
                return error.partial
            raise
