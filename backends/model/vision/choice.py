"""Whether a model runs on mlx-vlm."""

import re
from importlib.util import find_spec

from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import load_error, tensor_shapes
from mlx_driver.utils.settings import Settings

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")
_ASSISTANT = re.compile("mtp|assistant|eagle|dflash|dspark", re.IGNORECASE)
_HEAD_TENSOR = re.compile(r"(^|\.)(mtp[._]|eh_proj\.)")


def is_assistant(drafter: Checkpoint) -> bool:
    """Whether a drafter is one of mlx-vlm's, which read the target's hidden states."""
    config = drafter.config
    names = [config.get(key) for key in ("model_type", "speculators_model_type", "architectures")]
    return "dflash_config" in config or _ASSISTANT.search(str(names)) is not None


def ships_head(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether the checkpoint holds the weights of an MTP head that could be used."""
    if settings.sharded or not find_spec("mlx_vlm"):
        return False
    return any(map(_HEAD_TENSOR.search, tensor_shapes(checkpoint.weight_files)))


def uses_vlm(checkpoint: Checkpoint, settings: Settings, drafter: Checkpoint | None = None) -> bool:
    """Raises when it does and the vision extra is not installed."""
    assisted = drafter is not None and is_assistant(drafter)
    if settings.backend in ("lm", "optiq"):
        if assisted:
            raise load_error(f"--drafter {settings.drafter} needs --backend vlm or auto")
        return False
    wanted = settings.backend == "vlm" or checkpoint.is_vision or assisted
    if wanted and settings.sharded:
        raise load_error("models on mlx-vlm cannot be sharded: pass --text-only to use mlx-lm")
    if wanted and not all(map(find_spec, _EXTRA)):
        raise load_error(
            f"{settings.drafter if assisted else settings.model} needs the vision extra: run"
            " pip install 'mlx-driver[vision] @ file:///path/to/checkout', or in the checkout,"
            " pip install '.[vision]'" + ("" if assisted else "; --text-only does without images")
        )
    return wanted
