"""Failures, with the status and the body that each API gives them."""

from typing import Any

from mlx_driver.utils.errors import DriverError

_STATUS = {
    **dict.fromkeys(("invalid_request", "context_overflow", "unsupported", "limit_exceeded"), 400),
    **dict.fromkeys(("load_failed", "closed"), 503),
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self._counts: tuple[int, int] | None = None

    @classmethod
    def of(cls, error: "DriverError | Refusal") -> "Refusal":
        if isinstance(error, Refusal):
            return error
        # After its first line, a crash's message is the driver's log, which is not the client's.
        message, code = str(error).partition("\n")[0], str(error.code)
        refusal = cls(_STATUS.get(code, 500), message, code)
        if code == "limit_exceeded" and "limits.queued_" in message:
            refusal.status = 429
        elif code == "limit_exceeded" and "limits.request_bytes" in message:
            refusal.status = 413
        elif code == "context_overflow":
            # Agents shorten their history when they see their own API's words for this.
            refusal.code, details = "context_length_exceeded", getattr(error, "details", {})
            if "prompt_tokens" in details:
                refusal._counts = details["prompt_tokens"], details["context_length"] - 1
        return refusal

    def body(self, anthropic: bool) -> dict[str, Any]:
        failed = "api_error" if anthropic else "server_error"
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else failed)
        if not anthropic:
            return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
        message = str(self)
        if self.code == "context_length_exceeded":
            counts = self._counts and "{} tokens > {} maximum".format(*self._counts)
            message = f"prompt is too long: {counts or message}"
        return {"type": "error", "error": {"type": kind, "message": message}}
