"""JSON in, and JSON or server-sent events out. A request ends when its connection does."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import enforce

Json = dict[str, Any]
# It yields one JSON object, or else the pieces of an event stream.
Handler = Callable[[Json], AsyncGenerator[Json | str, None]]

# Unlike msgspec, the standard library takes the lone surrogates that JavaScript writes.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or any(
        name == b"anthropic-version" for name, _ in scope["headers"]
    )


async def send_json(send: Send, value: Json, status: int = 200) -> None:
    body = dumps(value).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def refuse(scope: Scope, send: Send, refusal: Refusal) -> None:
    await send_json(send, refusal.body(speaks_anthropic(scope)), refusal.status)


class Intake:
    """Holds the requests in flight to the driver's limits, before their bodies are read whole."""

    def __init__(self) -> None:
        self._requests = self._bytes = 0

    @contextmanager
    def admitting(self) -> Iterator[Callable[[Request], Awaitable[Json]]]:
        held = 0

        async def read(request: Request) -> Json:
            nonlocal held
            enforce("queued_requests", self._requests, "requests in flight")
            enforce("request_bytes", int(request.headers.get("content-length", 0)), "the body")
            if request.headers.get("content-encoding", "identity") != "identity":
                raise Refusal(415, "the body must not be compressed")
            pieces = []
            async for piece in request.stream():
                held += len(piece)
                self._bytes += len(piece)
                enforce("request_bytes", held, "the body")
                enforce("queued_bytes", self._bytes, "bytes in flight")
                pieces.append(piece)
            return _parse(b"".join(pieces))

        self._requests += 1
        try:
            yield read
        finally:
            self._requests -= 1
            self._bytes -= held


def _parse(data: bytes) -> Json:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    return {key: value for key, value in body.items() if value is not None}


class Endpoint:
    def __init__(self, handler: Handler, intake: Intake) -> None:
        self._handler = handler
        self._intake = intake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._intake.admitting() as read, suppress(ClientDisconnect):
            try:
                body = await read(Request(scope, receive))
                await _until_dropped(self._respond(body, send), receive)
            except RecursionError:
                await refuse(
                    scope, send, Refusal(400, "the body is past limits.nesting", "limit_exceeded")
                )
            except (DriverError, Refusal) as error:
                await refuse(scope, send, Refusal.of(error))

    async def _respond(self, body: Json, send: Send) -> None:
        """The status waits for the handler's first piece. After that, errors are its to send."""
        async with aclosing(self._handler(body)) as pieces:
            first = await anext(pieces)
            if not isinstance(first, str):
                return await send_json(send, first)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
            await send({"type": "http.response.body", "body": first.encode(), "more_body": True})
            async for piece in pieces:
                data = str(piece).encode()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})


async def _until_dropped(work: Awaitable[None], receive: Receive) -> None:
    # Once the body has been read, the only message left to receive is the disconnection.
    working, dropped = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, dropped), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        dropped.cancel()
