"""The one exception that reaches hosts."""

from typing import Literal

Code = Literal[
    "invalid_request",
    "context_overflow",
    "limit_exceeded",
    "unsupported",
    "io_error",
    "load_failed",
    "internal",
]


class DriverError(Exception):
    """A failure with a protocol code and a one-line message that names its cause."""

    def __init__(self, message: str, code: Code = "invalid_request") -> None:
        super().__init__(message)
        self.code: Code = code
