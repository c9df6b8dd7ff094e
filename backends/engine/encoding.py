"""A job for an encoder. Its prompt is its texts, end to end, and a step reads whole ones."""

from typing import Any

import numpy as np

from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.engine.sampling import not_finite
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.encoder.state import TextsState
from mlx_driver.backends.model.footprint import Footprint
from mlx_driver.utils.errors import DriverError


class EncodingTask(Task):
    def __init__(self, job: Job, footprint: Footprint, free: int) -> None:
        """Refuses a text whose pass could never fit in `free` bytes."""
        super().__init__(job, np)
        assert job.texts
        self._texts, self._delivered = job.texts, 0
        longest = int((lengths := np.diff(job.texts.bounds)).max())
        if (needed := footprint.temporaries(longest, longest)) > free:
            raise DriverError(
                f"text {lengths.argmax()} has {longest} tokens, which need {needed >> 20} MiB, and"
                f" the memory left after the weights is {free >> 20} MiB",
                "limit_exceeded",
            )

    def start(self, state: State) -> None:
        super().start(TextsState(self._texts, self._delivered))  # A failed step loses no more.
        self.sequences[0].published = self.length  # There is nothing to offer the caches.

    def row(self, sequence: Sequence, stop: int, most_read: int) -> Row:
        start = sequence.state.length
        stop = self._texts.chunk_end(start, stop)
        return Row(sequence, start, stop, reads_prompt=True, reads=stop - start)

    def read(self, row: Row, outputs: Any) -> None:
        if not np.isfinite(outputs).all():
            raise not_finite()
        self._texts.deliver(outputs)
        self._delivered, self.failures = row.stop, 0
