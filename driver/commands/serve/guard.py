"""Who may call: the checks that come before a request's body is read."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import refuse


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


class Guard:
    """A web page can reach loopback, by its address or through a name that it rebinds to it.

    The first way shows in `Origin` and the second in `Host`. A page does not know the key, so a
    server that has one may be called by any name.
    """

    def __init__(self, app: ASGIApp, key: str, origins: list[str]) -> None:
        self._app = app
        self._key = key.encode(errors="surrogateescape")
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(Headers(scope=scope), scope["path"]):
            await refuse(scope, send, refusal)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is not None and not {origin, "*"} & {*self._origins}:
            message = f"pages from {origin!r:.200} may not call this server: see --allow-origin"
            return Refusal(403, message, "forbidden")
        if not self._key:
            message = f"the Host {host!r:.200} is not this machine, and the server has no API key"
            return None if _is_local(host) else Refusal(403, message, "forbidden")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (
            headers.get("x-api-key", ""),
            token.strip() if scheme.lower() == "bearer" else "",
        )
        if path == "/health" or any(
            hmac.compare_digest(x.encode("latin-1"), self._key) for x in offered
        ):
            return None
        return Refusal(401, "the API key is missing or wrong", "invalid_api_key")
