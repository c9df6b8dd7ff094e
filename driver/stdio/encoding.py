"""From events to bytes, in the two forms of reply."""

import msgspec

from mlx_driver.utils.protocol.events import Error, Event, Finished, Result, Text
from mlx_driver.utils.protocol.requests import RequestId

_META = b"\x1e__META__:"
_json = msgspec.json.Encoder().encode


def plain(event: Event) -> bytes:
    match event:
        case Text():
            return event.text.encode().translate(None, b"\0\x1e")
        case Result():
            return _json(event.result) + b"\0"
        case Finished() | Error():
            fields = msgspec.to_builtins(event)
            del fields["type"]
            return _META * isinstance(event, Finished) + _json(fields) + b"\0"
    return b""


def tagged(request_id: RequestId | None, event: Event) -> bytes:
    return b'{"id":%b,%b\0' % (_json(request_id), _json(event)[1:])
