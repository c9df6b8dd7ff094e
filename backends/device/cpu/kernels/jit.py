"""Compiles kernels when first used, and keeps the machine code in the user's cache folder."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite  # type: ignore[import-untyped]
import llvmlite.binding as llvm  # type: ignore[import-untyped]
import xxhash

from mlx_driver.backends.device.cpu.kernels.ir import Code, Target
from mlx_driver.utils.user_cache import remembered

HEADER = struct.Struct("qqq")  # Of a command: its kernel's address, its size and its task count.
_KINDS = {"p": "ptr", "i": "i64", "f": "double"}
_lock = threading.Lock()


@functools.cache
def host() -> Target | None:
    """This processor, or None if it lacks fused multiply-add or float16 conversion."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("aarch64"):
        lanes, registers = 4, 32
        with contextlib.suppress(OSError):  # LLVM does not report these two.
            flags = Path("/proc/cpuinfo").read_text().split()
            features.update(dotprod="asimddp" in flags, bf16="bf16" in flags)
    elif all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        lanes, registers = 16, 32
    elif all(features.get(name) for name in ("avx2", "fma", "f16c")):
        lanes, registers = 8, 16
    else:
        return None
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


@functools.cache
def target() -> Target:
    found = host()
    assert found
    return found


def _machine(to: Target) -> Any:
    return llvm.Target.from_triple(to.triple).create_target_machine(
        to.cpu, to.features, opt=2, reloc="pic", codemodel="small"
    )


def assemble(code: Code, name: str) -> bytes:
    """An object file that defines `name`."""
    machine, module = _machine(code.target), llvm.parse_assembly(code.module(name))
    module.triple, module.data_layout = code.target.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled: all that is left is to put variables in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target()))
    # Never freed: worker threads run its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@functools.cache
def _version() -> str:
    """Names this source of the kernels on this processor."""
    key = xxhash.xxh3_64(repr((target(), llvmlite.__version__)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    return key.hexdigest()


class Kernel:
    """Machine code that does task number `code.index` of a command.

    `write(code, *variant, *arguments)` gives its body. The variant is fixed at compile time;
    `signature` has a letter for each argument: pointer, integer or float.
    """

    def __init__(self, write: Callable[..., None], signature: str) -> None:
        self._write, self._signature = write, signature
        self._layout = struct.Struct(
            HEADER.format + signature.translate(str.maketrans("pif", "qqd"))
        )
        self._addresses: dict[tuple[Any, ...], int] = {}

    def code(self, to: Target, variant: tuple[Any, ...]) -> Code:
        code = Code(to)
        arguments = [
            (code.arguments + 8 * i).load(_KINDS[letter])
            for i, letter in enumerate(self._signature)
        ]
        narrowed = (a.cast("fptrunc", "float") if a.kind == "double" else a for a in arguments)
        self._write(code, *variant, *narrowed)
        return code

    def address(self, variant: tuple[Any, ...] = ()) -> int:
        with _lock:
            if variant not in self._addresses:
                identity = repr((self._write.__module__, variant)).encode()
                name = f"{self._write.__name__}_{xxhash.xxh3_64_hexdigest(identity)}"
                made = remembered(
                    "kernels",
                    f"{_version()}-{name}",
                    lambda: assemble(self.code(target(), variant), name),
                )
                _engine().add_object_file(llvm.ObjectFileRef.from_data(made))
                _engine().finalize_object()
                self._addresses[variant] = _engine().get_function_address(name)
        return self._addresses[variant]

    def __call__(self, variant: tuple[Any, ...], tasks: int, *arguments: float) -> bytes:
        """A command for `pool.run`. Commands concatenate."""
        address = self._addresses.get(variant) or self.address(variant)
        return self._layout.pack(address, self._layout.size, tasks, *arguments)

    def bound(self, variant: tuple[Any, ...]) -> Callable[..., bytes]:
        """The same, quicker, for making many commands of one variant."""
        return functools.partial(self._layout.pack, self.address(variant), self._layout.size)


def kernel(signature: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda write: Kernel(write, signature)
