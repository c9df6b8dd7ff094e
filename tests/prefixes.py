"""Made-up cache state that depends on every earlier key, as a model's does."""

import threading

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.transfer import to_host
from mlx_driver.backends.prefix_cache.prefix import Identity

DTYPES = (mx.float32, mx.bfloat16, mx.float16, mx.uint32)


def keys_of(*parts):
    return np.concatenate([np.array(part, np.int64) for part in parts])


def _values(keys):
    return np.cumsum((keys + 7) * np.arange(1, len(keys) + 1)) % 251


def span_for(keys):
    values = _values(keys)[:, None] + np.arange(4).reshape(1, 2, 1, 2)
    arrays = to_host([mx.array(values).astype(dtype) for dtype in DTYPES])
    return {str(index): array for index, array in enumerate(arrays)}


def snapshot_for(keys):
    value = int(_values(keys)[-1])
    arrays = {
        "transposed": (mx.arange(6).reshape(2, 3) + value).astype(mx.bfloat16).T,
        "scalar": mx.array(value),
        "flags": mx.array([value % 2 == 0, True]),
        "empty": mx.zeros((1, 0, 3)),
    }
    return dict(zip(arrays, to_host(list(arrays.values())), strict=True))


def identity(anywhere, fingerprint="model-code"):
    return Identity(lambda: fingerprint, anywhere)


class Computed:
    """What the engine hands to the writer's thread."""

    earliest = 0

    def __init__(self, keys, identity, snapshots=(), attention=True):
        self.keys, self.identity, self.snapshots = keys, identity, list(snapshots)
        self._arrays = span_for(keys) if attention else {}
        self._saved = {at: snapshot_for(keys[:at]) for at in snapshots}

    def span(self, start, stop):
        return {name: x._replace(data=x.data[:, :, start:stop]) for name, x in self._arrays.items()}

    def snapshot(self, position):
        return self._saved[position]


def _described(tensors):
    return [(name, x.dtype, x.data.shape, x.data.tolist()) for name, x in tensors.items()]


def checked_length(source, keys, identity, have=0):
    """The length that a source gives, after checking that all of it is right for `keys`."""
    right = Computed(keys, identity)
    while stored := source.find(keys, have, identity):
        assert have < stored.length <= len(keys)
        done = have
        try:
            for span in stored.spans:
                assert span.start == done
                if tensors := span.read():
                    assert _described(tensors) == _described(right.span(span.start, span.stop))
                done = span.stop
            assert done == stored.length
            if not identity.resumes_anywhere:
                saved = stored.snapshots[done]()
                assert _described(saved) == _described(snapshot_for(keys[:done]))
        except (OSError, ValueError):
            continue  # The source has put the damaged file aside.
        return stored.length
    return 0


def drained(writer):
    written = threading.Event()
    writer.submit(written.set, optional=True)
    assert written.wait(60)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
