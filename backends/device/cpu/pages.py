"""Moves weights onto huge pages: streaming through small ones stalls on address translation."""

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Iterable

import mlx.core as mx

from mlx_driver.backends.device.cpu.kernels import pool
from mlx_driver.backends.device.cpu.tensor import address

HUGE = 2 << 20
IDLE = 1.0  # Seconds without a kernel.
MADV_COLLAPSE = 25  # It changes neither addresses nor content. Linux before 6.1 refuses it.


def enlarge(arrays: Iterable[mx.array]) -> None:
    """In idle moments, for the pages that `arrays` nearly fill: hardly any memory is added."""
    filled: Counter[int] = Counter()
    for array in arrays:
        if array.size and memoryview(array).c_contiguous:  # type: ignore[arg-type]
            start = address(array)
            stop = start + array.nbytes
            for page in range(start - start % HUGE, stop, HUGE):
                filled[page] += min(stop, page + HUGE) - max(start, page)
    pages = [page for page, size in filled.items() if size > 0.8 * HUGE]
    if pages:
        threading.Thread(target=_collapse, args=(pages,), name="pages", daemon=True).start()


def _collapse(pages: list[int]) -> None:
    advise = ctypes.CDLL(None).madvise
    for page in pages:
        while pool.idle_seconds() < IDLE:  # Copying takes a core, and holds up page faults.
            time.sleep(IDLE)
        advise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE), MADV_COLLAPSE)
