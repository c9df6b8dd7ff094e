"""Runs commands on all cores, without the GIL.

Each thread has a share of a command's tasks, and takes from the others' once its own is done. So
the caller only ever waits for a task that a worker has begun, never for a worker to turn up.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlx_driver.backends.device.cpu.kernels.ir import Code, Value, Variable
from mlx_driver.backends.device.cpu.kernels.jit import HEADER, Kernel, kernel, target

# Offsets in the shared state, a cache line or two apart. A share is `end << 32 | next task`.
THREADS, EPOCH, COMMAND, UNFINISHED, SLEEPERS, SEMAPHORE, SHARES = 0, 128, 136, 256, 384, 512, 640
SHARE = 128
# A waiting thread spins for so many nanoseconds, then offers its core to others, then sleeps.
# It stays awake through the engine's work between two decode steps.
SPIN, SLEEP = 20_000, 2_000_000
WORKSPACE = 16 << 20

Commands = Callable[[int], bytes]  # Those that do so many of an operation's first rows.


def thread_count() -> int:
    """OMP_NUM_THREADS, or the physical cores that this process may use."""
    cpus = os.sched_getaffinity(0)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return min(int(asked), len(cpus))
    count = len(cpus)
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def _read(at: Value) -> Value:
    return at.code.emit("i64", 0, f"load atomic i64, {at} seq_cst, align 8")


def _change(how: str, at: Value, by: Value | int) -> Value:
    """Atomically; the result is the old value."""
    return at.code.emit("i64", 0, f"atomicrmw {how} {at}, {at.code.index.like(by)} seq_cst")


def _execute(c: Code, command: Value, task: Value) -> None:
    c.do(f"call void {command.load('ptr').name}({command + HEADER.size}, {task})")


def _now(c: Code) -> Value:
    if c.target.x86:
        c.call("llvm.x86.sse2.pause", "void", 0)
    reading = c.stack("[2 x i64]")
    c.call("clock_gettime", "i32", 0, c.constant(time.CLOCK_MONOTONIC, "i32"), reading)
    return reading.load("i64") * 10**9 + (reading + 8).load("i64")


def _wait(c: Code, since: Value) -> Value:
    """One round of waiting. Gives the time waited so far."""
    waited = _now(c) - since
    with c.when(waited > SPIN):
        c.call("sched_yield", "i32", 0)
    return waited


def _take_tasks(c: Code, state: Value, thread: Value) -> None:
    threads, done = (state + THREADS).load("i64"), Variable(c.constant(0))
    for turn in c.range(0, threads):
        share = state + SHARES + (thread + turn) % threads * SHARE
        again = c.label()
        seen = _read(share)
        with c.when((seen & 0xFFFFFFFF) < (seen >> 32), then=again):
            taken = _change("add", share, 1)
            task = taken & 0xFFFFFFFF
            with c.when(task < (taken >> 32)):
                # Read only now: the command cannot change while one of its tasks is held.
                _execute(c, (state + COMMAND).load("ptr"), task)
                done.set(done.get() + 1)
    with c.when(done.get() > 0):
        _change("sub", state + UNFINISHED, done.get())


@kernel("")
def work(c: Code) -> None:
    """The life of worker number `index`; the arguments are the shared state."""
    state, seen, since = c.arguments, Variable(c.constant(0)), Variable(_now(c))
    forever = c.label()
    epoch = _read(state + EPOCH)
    with c.when(epoch > seen.get(), then=forever):
        seen.set(epoch)
        _take_tasks(c, state, c.index)
        since.set(_now(c))
    with c.when(_wait(c, since.get()) > SLEEP):
        # A command published just now is missed, which is harmless: the caller does it alone.
        _change("add", state + SLEEPERS, 1)
        c.call("sem_wait", "i32", 0, state + SEMAPHORE)
        since.set(_now(c))
    c.do(f"br label %{forever}\nunreached:")


@kernel("")
def dispatch(c: Code) -> None:
    """Run the commands at `arguments`, which end with a zero; `index` points to the state."""
    state, at = c.index.cast("inttoptr", "ptr"), Variable(c.arguments)
    threads = (state + THREADS).load("i64")
    top = c.label()
    command = at.get()
    with c.when(command.load("i64") > 0, then=top):
        tasks = (command + 16).load("i64")
        with c.when(tasks.equals(1)):
            _execute(c, command, c.constant(0))
        with c.when(tasks > 1):
            (state + COMMAND).store(command)
            (state + UNFINISHED).store(tasks)
            for thread in c.range(0, threads):
                first, end = (((thread + n) * tasks + threads - 1) // threads for n in (0, 1))
                share = state + SHARES + thread * SHARE
                c.do(f"store atomic {end << 32 | first}, {share} release, align 8")
            _change("add", state + EPOCH, 1)
            with c.when(_read(state + SLEEPERS) > 0):
                for _ in c.range(0, _change("xchg", state + SLEEPERS, 0)):
                    c.call("sem_post", "i32", 0, state + SEMAPHORE)
            _take_tasks(c, state, c.constant(0))
            with c.when(_read(state + UNFINISHED) > 0):
                since = _now(c)
                again = c.label()
                with (
                    c.when(_read(state + UNFINISHED) > 0, then=again),
                    c.when(_wait(c, since) > SLEEP // 5),
                ):
                    c.call("usleep", "i32", 0, c.constant(1, "i32"))  # Frees a core for the worker.
        at.set(command + (command + 8).load("i64"))


@kernel("")
def _any_of(c: Code) -> None:
    """The arguments are commands, whose tasks are numbered one after another."""
    at, task = Variable(c.arguments), Variable(c.index)
    again = c.label()
    tasks = (at.get() + 16).load("i64")
    with c.when(task.get() > tasks - 1, then=again):
        task.set(task.get() - tasks)
        at.set(at.get() + (at.get() + 8).load("i64"))
    _execute(c, at.get(), task.get())


def together(commands: list[bytes]) -> bytes:
    """Commands that do not depend on each other as one, so that threads wait only once."""
    if len(commands) == 1:
        return commands[0]
    tasks, body = sum(HEADER.unpack_from(each)[2] for each in commands), b"".join(commands)
    return HEADER.pack(_any_of.address(), HEADER.size + len(body), tasks) + body


def _permanent(size: int) -> int:
    """The address of zeroed, page-aligned memory that outlives the interpreter's shutdown."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def workspace() -> int:
    """WORKSPACE bytes, in which one command leaves data for the next of the same `run`."""
    return _permanent(WORKSPACE)


@functools.cache
def threads() -> int:
    return thread_count()


@functools.cache
def _start() -> tuple[Callable[[bytes, int], None], int]:
    target()
    state = _permanent(SHARES + threads() * SHARE)
    ctypes.c_int64.from_address(state + THREADS).value = threads()
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(state + SEMAPHORE), 0, 0)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    for thread in range(1, threads()):
        worker = function(work.address())
        threading.Thread(target=worker, args=(state, thread), name="kernels", daemon=True).start()
    return function(dispatch.address()), state


_turn = threading.Lock()
_last_run = time.monotonic()


def run(commands: bytes) -> None:
    global _last_run
    with _turn:
        call, state = _start()
        call(commands + b"\0\0\0\0\0\0\0\0", state)
        _last_run = time.monotonic()


def idle_seconds() -> float:
    return 0.0 if _turn.locked() else time.monotonic() - _last_run


def by_rows(body: Kernel, variant: tuple[Any, ...], cost: int, *arguments: float) -> Commands:
    """For a kernel whose last arguments are its rows, and how many of them make a task.

    A row has `cost` elements, and small work stays on one thread.
    """
    each = max(16384 // max(cost, 1), 1)
    return lambda rows: body(variant, -(-rows // each), *arguments, rows, each)


def own_rows(c: Code, rows: Value, each: Value) -> Iterator[Value]:
    """In such a kernel, the loop over this task's rows."""
    return c.range(c.index * each, ((c.index + 1) * each).min(rows))
