"""From a checkpoint to one of mlx-vlm's drafters, whether it is one or only ships one."""

from dataclasses import replace
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.utils import tree_reduce
from mlx_vlm.speculative import drafters
from mlx_vlm.speculative.utils import speculative_prefill_kwargs

from mlx_driver.backends.model.loading import finish_loading
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, without_boms
from mlx_driver.utils.settings import Settings


def knows_head(checkpoint: Checkpoint) -> bool:
    """Whether mlx-vlm can make a drafter of the head that a model's own checkpoint holds."""
    return drafters.get_mtp_splitter(source_config=checkpoint.config) is not None


class Network(NamedTuple):
    """A drafter's weights. Until `evaluate`, none has been read."""

    model: nn.Module
    kind: str  # "mtp", "eagle3" or "dflash".
    checkpoint: Checkpoint

    @classmethod
    def open(cls, checkpoint: Checkpoint, target: nn.Module, settings: Settings) -> "Network":
        with (
            failing_as(f"cannot load a drafter from {checkpoint.folder}"),
            without_boms(checkpoint.folder) as folder,
        ):
            trusted = settings.trust_remote_code
            model, kind = drafters.load_drafter(str(folder), lazy=True, trust_remote_code=trusted)
        assert isinstance(model, nn.Module)
        with failing_as("--drafter does not fit this model"):
            drafters.validate_drafter_compatibility(target, model, kind)
            if kind == "eagle3":
                # It takes the target's embedding in place of its own, which then need not be read.
                own = model.embed_tokens
                if model.bind(target).embed_tokens is not own:
                    model.embed_tokens = None
        return cls(model, kind, checkpoint)

    @property
    def nbytes(self) -> int:
        total: int = tree_reduce(lambda size, x: size + x.nbytes, self.model.parameters(), 0)
        return total

    @property
    def tap_options(self) -> dict[str, Any]:
        """What makes a target on mlx-vlm return the hidden states that this drafter reads."""
        options: dict[str, Any] = speculative_prefill_kwargs(self.kind, self.model)
        options.pop("return_shared_kv", None)  # Keys and values are read from the pool.
        return options

    def evaluate(self, settings: Settings) -> None:
        finish_loading(self.model, self.checkpoint, replace(settings, adapter=None))
