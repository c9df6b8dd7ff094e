"""What a model is in both forms of the client: a name and a driver."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from mlx_driver.client.options import AnyPath, LoadOptions
from mlx_driver.client.requests import Prepared
from mlx_driver.client.supervisor import Supervisor

T = TypeVar("T")


class BaseModel:
    def __init__(self, name: AnyPath, options: LoadOptions) -> None:
        self.name = os.fspath(name)
        self._driver = Supervisor(self.name, options)
        # At exit there is nothing to do: the driver leaves when its pipes close.
        weakref.finalize(self, self._driver.release).atexit = False

    @property
    def pid(self) -> int | None:
        """The driver's process id, while one is running."""
        return self._driver.pid

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _sent(self, prepared: Prepared[T]) -> Prepared[T]:
        self._driver.submit(prepared.call)
        return prepared

    def _all_sent(self, each: Iterable[Prepared[Any]]) -> list[Prepared[Any]]:
        prepared = list(each)
        self._driver.submit(*(one.call for one in prepared))
        return prepared
