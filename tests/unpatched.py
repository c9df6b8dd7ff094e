"""Runs a function in a process of its own, where the driver has patched nothing."""

import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import mlx.core as mx


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(module, name, arguments, options):
    function = getattr(importlib.import_module(module), name).__wrapped__
    for each in (mx.fast.scaled_dot_product_attention, mx.fast.rope, mx.fast.rms_norm):
        assert type(each) is type(mx.add), "the oracle's process has been patched"
    mx.disable_compile()  # On a CPU, it would spend seconds in the C++ compiler.
    return function(*arguments, **options)


def unpatched(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        if multiprocessing.parent_process():
            return function(*arguments, **options)
        where = function.__module__, function.__name__
        return _process().submit(_call, *where, arguments, options).result()

    return call
