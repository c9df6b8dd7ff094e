"""Where the driver keeps what it can rebuild."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The user's cache folder for this program. It may not exist, and may be read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-driver"
