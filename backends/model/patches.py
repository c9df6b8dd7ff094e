"""Every change that the driver makes to a library. Importing this module makes none."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_driver.backends.model.cache_view import CacheView


def _routed(stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
        return k.attend(q, **options) if type(k) is CacheView else stock(q, k, v, **options)

    return attention


@functools.cache
def install() -> None:
    mx.fast.scaled_dot_product_attention = _routed(mx.fast.scaled_dot_product_attention)
