"""The output file, which is also the record of how far a batch has come.

Each result carries a digest of what it answers. So a rerun can tell where to go on, and when
the file is something else that it must leave alone.
"""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import replacing, try_lock

_OPENING = b'{"line":'


class Line(NamedTuple):
    number: int
    digest: str
    text: str


class _Recorded(msgspec.Struct):
    line: int
    digest: str
    error: str | None = None


def _encoded(result: dict[str, object]) -> bytes:
    """An id that is echoed may hold a lone surrogate, which is written as it was: escaped."""
    text = json.dumps(
        result, ensure_ascii=False, separators=(",", ":"), default=msgspec.to_builtins
    )
    return text.encode(errors="backslashreplace") + b"\n"


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = self._open()
        self.done = 0
        self.failed = 0

    def close(self) -> None:
        self._file.close()

    def _open(self) -> BinaryIO:
        if self._path.exists() and not self._path.is_file():
            raise DriverError(f"{self._path} is not a regular file, which a rerun needs")
        file = self._path.open("a+b")
        if not try_lock(file.fileno()):
            raise DriverError(f"another batch is writing {self._path}")
        return file

    def resume(self, lines: Iterator[Line]) -> list[Line]:
        """Take from `lines` those that have a result, and return the ones that failed."""
        self._file.seek(0)
        failed: list[Line] = []
        whole, data = 0, b"\n"
        for data in self._file:
            if not (recorded := self._recorded(data)):
                if data.endswith(b"\n") or not _OPENING.startswith(data[: len(_OPENING)]):
                    raise DriverError(f"{self._path} holds something other than a batch's results")
                self._file.truncate(whole)  # The last write was cut short.
                return failed
            line = next(lines, None)
            changed = line and line.digest != recorded.digest and recorded.error is None
            if not line or line.number != recorded.line or changed:
                problem = f"its line {recorded.line} is for another request, model or options"
                raise DriverError(f"cannot resume {self._path}: {problem}. Name a new file")
            if recorded.error is not None:
                failed.append(line)
            self.done += 1
            whole += len(data)
        if not data.endswith(b"\n"):
            self._file.write(b"\n")
        return failed

    @staticmethod
    def _recorded(data: bytes) -> _Recorded | None:
        try:
            return msgspec.convert(json.loads(data), _Recorded)
        except (ValueError, RecursionError):
            return None

    def append(self, result: dict[str, object]) -> None:
        self._file.write(_encoded(result))
        self._file.flush()
        self.done += 1
        self.failed += "error" in result

    def mend(self, results: Iterable[dict[str, object]]) -> None:
        """Put new results in the place of those lines' errors, in one step."""
        fresh = {result["line"]: result for result in results}
        self.failed += sum("error" in result for result in fresh.values())
        self._file.seek(0)
        with replacing(self._path.resolve()) as draft:
            os.fchmod(draft.fileno(), stat.S_IMODE(self._path.stat().st_mode))
            for data in self._file:
                result = fresh.get(json.loads(data)["line"])
                draft.write(_encoded(result) if result else data)
        self._file.close()
        self._file = self._open()
