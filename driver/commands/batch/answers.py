"""From lines to their results. Many run at once, and they come back in order."""

import json
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mlx_driver.client import DriverError, Model, Result
from mlx_driver.commands.batch.journal import Line
from mlx_driver.commands.loading import cause
from mlx_driver.utils.protocol.limits import LIMITS

IN_FLIGHT = 96  # More than the driver runs at once, so that it never waits for us.
AHEAD = 2048  # How many lines may start behind one that is slow.
_STREAMS = ("chat", "generate", "completion")
_ID_KEYS = ("id", "custom_id")


def _parse(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.encode())
    except UnicodeEncodeError:
        raise DriverError("the line is not text in UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise DriverError(f"invalid JSON: {getattr(error, 'msg', error)}") from None
    if isinstance(value, str):
        return {"messages": [{"role": "user", "content": value}]}
    if not isinstance(value, dict):
        raise DriverError("a line must be a JSON object or a JSON string")
    return value


def _described(result: Result[Any], request: dict[str, Any]) -> dict[str, Any]:
    if result.finish_reason == "cancelled":  # Only a signal to the driver does this.
        raise DriverError("the driver was stopped by a signal", "crashed")
    described = {name: value for name, value in vars(result).items() if value is not None}
    held = request.get("response_format") or request["options"].get("response_format") or {}
    if str(held.get("type")).startswith("json") and result.finish_reason != "tool_calls":
        try:
            if result.finish_reason != "stop":
                raise ValueError
            described["object"] = json.loads(result.text)
        except ValueError:
            described |= {"error": "the reply was cut short", "code": "incomplete_output"}
    return described


class Answerer:
    def __init__(self, model: Model, system: str | None, defaults: dict[str, Any]) -> None:
        self._model = model
        self._system = system
        self._defaults = defaults
        self._retrying = threading.Lock()

    def results(self, lines: Iterable[Line]) -> Iterator[dict[str, Any]]:
        pool, size = ThreadPoolExecutor(IN_FLIGHT), 0
        started: deque[tuple[int, Future[dict[str, Any]]]] = deque()
        try:
            for line in lines:
                started.append((len(line.text), pool.submit(self._result, line)))
                size += len(line.text)
                while started and (
                    started[0][1].done() or len(started) > AHEAD or size > LIMITS.request_bytes
                ):
                    length, oldest = started.popleft()
                    size -= length
                    yield oldest.result()
            while started:
                yield started.popleft()[1].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _result(self, line: Line) -> dict[str, Any]:
        result: dict[str, Any] = {"line": line.number}
        try:
            value = _parse(line.text)
            result |= {key: value.pop(key) for key in _ID_KEYS if key in value}
            result |= self._surviving_crashes(self._request(value))
        except DriverError as error:
            if error.code in ("load_failed", "closed"):  # No line is to blame.
                raise
            result |= {"error": cause(error), "code": error.code}
        return result | {"digest": line.digest}

    def _request(self, value: dict[str, Any]) -> dict[str, Any]:
        request = {"method": "generate" if "prompt" in value else "chat"} | value
        if request["method"] not in _STREAMS:
            return request
        if isinstance(options := value.get("options") or {}, dict):
            defaults = {name: x for name, x in self._defaults.items() if value.get(name) is None}
            request["options"] = defaults | {
                name: x for name, x in options.items() if x is not None
            }
        if self._system and isinstance(prompt := value.get("prompt"), str):
            request["prompt"] = f"{self._system}\n\n{prompt}"
        if self._system and isinstance(messages := value.get("messages"), list) and messages:
            first = messages[0].get("role") if isinstance(messages[0], dict) else None
            if first not in ("system", "developer"):
                request["messages"] = [{"role": "system", "content": self._system}, *messages]
        return request

    def _surviving_crashes(self, request: dict[str, Any]) -> dict[str, Any]:
        """A crash fails every line in flight. They go again one by one, so only its cause fails."""
        with self._retrying:
            pass
        try:
            return self._ask(request)
        except DriverError as error:
            if error.code != "crashed":
                raise
        with self._retrying:
            return self._ask(request)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["method"] not in _STREAMS:
            return {"result": self._model.request(request)}
        return _described(self._model.stream_requests([request])[0].result(), request)
