"""What the command line decides for the life of the process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DEFAULT_MODEL = "mlx-community/gemma-3-270m-it-qat-4bit"


@dataclass(frozen=True)
class Settings:
    """Sizes are in bytes. None leaves the choice to the driver."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    subfolder: str | None = None
    adapter: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    device: Literal["cpu", "gpu"] | None = None
    backend: Literal["auto", "lm", "vlm", "optiq"] = "auto"
    trust_remote_code: bool = False
    stock_ops: bool = False
    drafter: str | None = None
    draft_block_size: int | None = None
    kv_bits: int | None = None
    memory: int | None = None
    cache_memory: int | None = None
    cache_dir: Path | None = None
    cache_disk: int = 10 << 30
    shards: int | None = None
    hostfile: Path | None = None

    @property
    def sharded(self) -> bool:
        return (self.shards or 1) > 1 or self.hostfile is not None
