"""The exceptions that reach hosts."""

from typing import Literal, Self

Code = Literal[
    "invalid_request",
    "context_overflow",
    "limit_exceeded",
    "unsupported",
    "invalid_output",
    "io_error",
    "load_failed",
    "internal",
]


class DriverError(Exception):
    """A failure with a protocol code and a one-line message that names its cause."""

    def __init__(self, message: str, code: Code = "invalid_request") -> None:
        super().__init__(message)
        self.code: Code = code


class ContextOverflow(DriverError):
    """A prompt that leaves no room for a reply. Counting may have stopped at `prompt_tokens`."""

    def __init__(self, prompt_tokens: int, context_length: int, *, exact: bool = True) -> None:
        count = prompt_tokens if exact else f"at least {prompt_tokens}"
        super().__init__(
            f"context length exceeded: the prompt has {count} tokens, and the model's context of"
            f" {context_length} must hold the reply too",
            "context_overflow",
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length
        self._count = count

    def naming(self, subject: str, advice: str = "") -> Self:
        """The same for a text that is only read, so that no reply needs room."""
        self.args = (
            f"context length exceeded: {subject} has {self._count} tokens, and the model reads at"
            f" most {self.context_length}{advice}",
        )
        return self
