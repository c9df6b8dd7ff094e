"""How a check ends. It returns what it saw, or raises one of these."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from mlx_driver.utils.errors import Code, DriverError


class Failure(Exception):
    pass


class Skip(Exception):
    """The check does not apply to this model."""


class Outcome(Struct):
    check: str
    status: Literal["pass", "fail", "skip"]
    detail: str


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def require_refusal(code: Code, what: str, ask: Callable[[], object]) -> str:
    """Returns the error's message."""
    try:
        ask()
    except DriverError as error:
        require(error.code == code, f"{what} gave {error.code}, not {code}: {error}")
        return str(error)
    raise Failure(f"{what} was accepted")


def attempt(name: str, check: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, "pass", check())
    except Skip as reason:
        return Outcome(name, "skip", str(reason))
    except (Failure, DriverError) as reason:
        return Outcome(name, "fail", str(reason))
