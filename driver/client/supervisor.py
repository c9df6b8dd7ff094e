"""Keeps a driver available: starts one on demand, and again after a crash."""

import os
import sys
import threading
import time
from dataclasses import fields
from typing import Any

from mlx_driver.client.call import Call
from mlx_driver.client.connection import Connection
from mlx_driver.client.errors import DriverError, closed_error
from mlx_driver.client.options import LoadOptions
from mlx_driver.client.results import event_from, value_from
from mlx_driver.utils.protocol.events import Progress
from mlx_driver.utils.settings import Settings

FIRST_DELAY, LONGEST_DELAY, HEALTHY_AFTER = 0.25, 30.0, 60.0  # In seconds.
_FLAGS = {field.name for field in fields(Settings)} - {"model"} | {"text_only"}


def _command(model: str, flags: dict[str, Any]) -> list[str]:
    """No value, and no model name, can be read as a flag or a subcommand."""
    arguments = []
    for name, value in flags.items():
        if name not in _FLAGS:
            raise DriverError(f"unknown option {name}")
        if value is not None and value is not False:
            flag = f"--{name.replace('_', '-')}"
            arguments.append(flag if value is True else f"{flag}={value}")
    # -P keeps Python from importing files that happen to lie in the working directory.
    return [sys.executable, "-P", "-m", "mlx_driver", *arguments, "--", model]


class Supervisor:
    """Any thread may use it, and only `wait` blocks."""

    def __init__(self, model: str, options: LoadOptions) -> None:
        flags: dict[str, Any] = dict(options)
        self._on_progress = flags.pop("on_progress", None)
        self._on_log = flags.pop("on_log", None)
        # Fixed now, so that a restart loads the same model.
        self._cwd, self._env = os.getcwd(), {**os.environ, **(flags.pop("env", None) or {})}
        self._command = _command(model, flags)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connection: Connection | None = None
        self._waiting: list[Call] | None = None  # The calls that share a start, while it lasts.
        self._methods: list[str] = []
        self._delay = self._started = 0.0

    @property
    def pid(self) -> int | None:
        return self._connection.pid if self._connection else None

    def submit(self, *calls: Call) -> None:
        if os.getpid() != self._owner:
            raise DriverError("a model cannot be used after a fork: load it again", "closed")
        with self._lock:
            if self._closed.is_set():
                for call in calls:
                    call.fail(closed_error())
            elif self._waiting is not None:
                self._waiting += calls
            elif self._connection and not self._connection.failure:
                self._send(self._connection, *calls)
            else:
                self._waiting = list(calls)
                threading.Thread(target=self._start, name="mlx-driver", daemon=True).start()

    def close(self) -> None:
        """Fail what is pending, and tell the driver to leave."""
        if os.getpid() == self._owner:
            with self._lock:
                self._closed.set()
                if self._connection:
                    self._connection.close()
                self._fail_waiting(closed_error())

    def wait(self) -> None:
        """After `close`: return once the driver has exited."""
        if self._connection and os.getpid() == self._owner:
            self._connection.wait()

    def release(self) -> None:
        """For a model that nothing refers to. A finalizer may run anywhere, so it takes no lock."""
        if self._connection and os.getpid() == self._owner:
            self._connection.terminate()

    def _send(self, connection: Connection, *calls: Call) -> None:
        for call in calls:
            if call.method not in self._methods:
                call.fail(DriverError(f"this model has no method {call.method}", "unsupported"))
        connection.send(*(call for call in calls if call.method in self._methods))

    def _fail_waiting(self, error: DriverError) -> None:
        for call in self._waiting or ():
            call.fail(error)
        self._waiting = None

    def _start(self) -> None:
        try:
            connection = self._launch()
        except Exception as error:
            if self._connection:
                self._connection.close()
            with self._lock:
                self._fail_waiting(DriverError(str(error), "load_failed"))
        else:
            with self._lock:
                self._send(connection, *self._waiting or ())
                self._waiting = None

    def _launch(self) -> Connection:
        if previous := self._connection:
            # The wait doubles for as long as drivers keep dying young.
            young = previous.failed_at - self._started < HEALTHY_AFTER
            self._delay = min(max(2 * self._delay * young, FIRST_DELAY), LONGEST_DELAY)
            self._closed.wait(previous.failed_at + self._delay - time.monotonic())
            previous.wait()  # Two copies of a model may not fit in memory.
        with self._lock:
            if self._closed.is_set():
                raise closed_error()
            connection = Connection(self._command, self._cwd, self._env, self._on_log)
            self._connection, self._started = connection, time.monotonic()
        ready, described = (
            Call(b'{"method":"%b"}' % name.encode(), name) for name in ("ready", "capabilities")
        )
        connection.send(ready, described)
        self._result(ready)
        self._methods = self._result(described)["methods"]
        return connection

    def _result(self, call: Call) -> Any:
        for frames in call.read(wants_text=False):
            for event in map(event_from, frames):
                if self._on_progress and isinstance(event, Progress):
                    self._on_progress(event)
        return value_from(call.frames)
