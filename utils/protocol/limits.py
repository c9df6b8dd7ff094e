"""The stated limits. `capabilities` reports them, and docs/limits.md explains them."""

from msgspec import Struct

from mlx_driver.utils.errors import DriverError


class Limits(Struct, frozen=True):
    request_bytes: int = 64 << 20
    nesting: int = 128
    queued_requests: int = 4096
    queued_bytes: int = 512 << 20
    images: int = 64
    image_bytes: int = 32 << 20
    image_pixels: int = 120_000_000
    schema_bytes: int = 1 << 20
    schema_parts: int = 50_000
    schema_branches: int = 1000
    beams: int = 64
    stop_strings: int = 64
    stop_string_length: int = 1024
    logprobs: int = 20
    texts: int = 16384


LIMITS = Limits()


def enforce(name: str, amount: int, subject: str) -> None:
    """Refuse `subject` when `amount` is past the limit called `name`."""
    limit = getattr(LIMITS, name)
    if amount > limit:
        raise DriverError(f"{subject}: {amount} is past limits.{name} ({limit})", "limit_exceeded")
