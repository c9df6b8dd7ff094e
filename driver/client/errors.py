"""Every failure of a call."""

from typing import TYPE_CHECKING, Any, Literal

from mlx_driver.utils import errors

if TYPE_CHECKING:
    from mlx_driver.client.messages import Message
    from mlx_driver.client.results import Content

# The protocol's codes, then those for failures that only the client can see.
ErrorCode = (
    errors.Code | Literal["timeout", "closed", "crashed", "incomplete_output", "invalid_output"]
)


class DriverError(errors.DriverError):
    """A failed call, with a `code` to act on."""

    code: ErrorCode  # type: ignore[assignment]

    def __init__(self, message: str, code: ErrorCode = "invalid_request", **details: Any) -> None:
        super().__init__(message)
        self.code = code
        self.details = details
        """The other fields of the driver's error, such as the two counts of an overflow."""
        self.partial: Content | None = None
        """What a generation had produced. It is a whole Result if the driver ended the reply."""
        self.messages: list[Message] | None = None
        """The history that a tool loop had reached."""


def closed_error() -> DriverError:
    return DriverError("the model was closed", "closed")
