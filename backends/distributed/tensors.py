"""Arrays as they travel between ranks."""

import numpy as np

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.transfer import to_device, to_host
from mlx_driver.backends.distributed.messages import Packed
from mlx_driver.backends.kv.snapshot import Snapshot


def pack(array: HostArray) -> Packed:
    return Packed(array.dtype, array.data.itemsize, array.data.shape, array.data.tobytes())


def unpack(packed: Packed) -> HostArray:
    data = np.frombuffer(packed.data, f"u{packed.itemsize}")
    return HostArray(packed.dtype, data.reshape(packed.shape))


def pack_snapshot(snapshot: Snapshot) -> dict[str, Packed]:
    return dict(zip(snapshot, map(pack, to_host(list(snapshot.values()))), strict=True))


def unpack_snapshot(packed: dict[str, Packed]) -> Snapshot:
    return {name: to_device(unpack(x)) for name, x in packed.items()}
