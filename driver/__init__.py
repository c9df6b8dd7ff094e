"""Local language and vision models on MLX, served as JSON over stdio.

The names here are the Python client's. They are imported at first use, because the driver's own
process imports this package too, and its start-up time counts.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mlx_driver.client import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name[0].isupper() or name in ("load", "load_async", "events", "__all__"):
            return getattr(import_module("mlx_driver.client"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
