"""Made-up cache state that depends on every earlier key, as a model's does."""

import mlx.core as mx
import numpy as np

from mlx_driver.backends.prefix_cache.prefix import Prefix, Span

DTYPES = (mx.float32, mx.bfloat16, mx.float16, mx.uint32)


def keys_of(*parts):
    return np.concatenate([np.array(part, np.int64) for part in parts])


def _values(keys):
    return np.cumsum((keys + 7) * np.arange(1, len(keys) + 1)) % 251


def arrays_for(keys, start, stop):
    values = _values(keys)[start:stop, None] + np.arange(4).reshape(1, 2, 1, 2)
    return [mx.array(values).astype(dtype) for dtype in DTYPES]


def checkpoint_for(keys):
    value = int(_values(keys)[-1])
    return {
        "transposed": (mx.arange(6).reshape(2, 3) + value).astype(mx.bfloat16).T,
        "scalar": mx.array(value),
        "flags": mx.array([value % 2 == 0, True]),
        "empty": mx.zeros((1, 0, 3)),
    }


def prefix_for(keys, checkpoints=(), span=16, attention=True):
    bounds = [(at, min(at + span, len(keys))) for at in range(0, len(keys), span)]
    spans = [Span(*each, arrays_for(keys, *each) if attention else []) for each in bounds]
    saved = {at: checkpoint_for(keys[:at]) for at in checkpoints}
    mx.eval([each.arrays for each in spans], saved)
    return Prefix(keys, spans, saved)


def _described(arrays):
    return [(array.dtype, array.shape, array.tolist()) for array in arrays]


def checked_length(prefix, keys, have=0):
    """The length of what a tier found, after checking that all of it is right for `keys`."""
    if prefix is None:
        return 0
    assert len(prefix.keys) > have
    assert prefix.keys.tolist() == keys[: len(prefix.keys)].tolist()
    for span in prefix.spans:
        assert span.start == have
        if span.arrays:
            assert _described(span.arrays) == _described(arrays_for(keys, span.start, span.stop))
        have = span.stop
    assert have >= len(prefix.keys)
    for at, saved in prefix.checkpoints.items():
        right = checkpoint_for(keys[:at])
        assert (list(saved), _described(saved.values())) == (
            list(right),
            _described(right.values()),
        )
    return len(prefix.keys)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
