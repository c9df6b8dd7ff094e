"""Whether a model runs on mlx-vlm."""

from importlib.util import find_spec

from mlx_driver.utils.checkpoint import Checkpoint
from mlx_driver.utils.model_files import load_error
from mlx_driver.utils.settings import Settings

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")


def uses_vlm(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Raises when it does and the vision extra is not installed."""
    wanted = settings.backend == "vlm" or (settings.backend == "auto" and checkpoint.is_vision)
    if wanted and ((settings.shards or 1) > 1 or settings.hostfile):
        raise load_error("vision models cannot be sharded: pass --text-only to do without images")
    if wanted and not all(map(find_spec, _EXTRA)):
        raise load_error(
            f"{settings.model} needs the extra mlx-driver[vision]: in the checkout, run"
            " pip install '.[vision]' (or pass --text-only to do without images)"
        )
    return wanted
