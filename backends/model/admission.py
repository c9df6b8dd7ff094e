"""Refuses a model before its weights are read, and where it can, before they are downloaded.

Every start imports this module, so MLX is imported only by the checks that precede a download.
"""

from importlib.util import find_spec

from mlx_driver.backends.model.encoder.recipe import encoder_kind
from mlx_driver.backends.model.vision.choice import is_assistant, uses_vlm
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.config import text_config
from mlx_driver.utils.hub.model_files import load_error
from mlx_driver.utils.settings import Settings

_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}
# Loading drops some tensors, such as a tied output layer's copy or an unused vision tower. These
# are the least shares of the files that are taken to remain. Loading then checks the true size.
_KEPT, _KEPT_AS_TEXT = 0.8, 0.5


def check_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """Added tokens past the embedding are spares. Ordinary ones mean another model's tokenizer."""
    tokenizer, rows = vocabulary.tokenizer, checkpoint.embedding_rows
    beyond = map(tokenizer.id_to_token, range(rows, vocabulary.size))
    if any(token is not None and token not in vocabulary.added_tokens for token in beyond):
        raise load_error(
            f"the tokenizer has {vocabulary.size} tokens, but the model's embedding has only {rows}"
        )


def admit_model(settings: Settings, checkpoint: Checkpoint, file_bytes: int) -> None:
    """Refuse a download that could not run, or could not fit."""
    from mlx_driver.backends.model import loading

    loading.check_model(checkpoint, settings)
    if settings.adapter is not None:
        loading.adapter_folder(settings.adapter)
    _check_size(settings, checkpoint, file_bytes)
    if not (encoder_kind(checkpoint, settings) or "model_file" in checkpoint.config):
        if uses_vlm(checkpoint, settings):
            _check_vision(checkpoint, settings)
        elif not settings.drafter:  # Some drafters move a text model to mlx-vlm.
            loading.text_model_config(checkpoint, settings)
    Vocabulary.load(checkpoint.folder, settings.trust_remote_code)


def admit_drafter(settings: Settings, checkpoint: Checkpoint, file_bytes: int) -> None:
    from mlx_driver.backends.model import loading

    _check_size(settings, checkpoint, file_bytes)
    if not is_assistant(checkpoint):
        loading.check_model(checkpoint, settings)
        loading.text_model_config(checkpoint, settings)


def _check_vision(checkpoint: Checkpoint, settings: Settings) -> None:
    from mlx_vlm.utils import get_model_type

    from mlx_driver.backends.model.vision.processor import Processor

    kind = str(get_model_type(checkpoint.config))
    if "." in kind or not find_spec(f"mlx_vlm.models.{kind}"):
        raise load_error(f"mlx-vlm does not support the model type {kind!r}")
    Processor(checkpoint, settings.trust_remote_code)


def _check_size(settings: Settings, checkpoint: Checkpoint, file_bytes: int) -> None:
    from mlx_driver.backends.device.memory import check_fits
    from mlx_driver.backends.model.loading import select_device

    if settings.hostfile:  # The other machines' memory is not known yet.
        return
    select_device(settings)
    config, size = text_config(checkpoint.config), file_bytes
    if settings.dtype and not (config.get("quantization") or config.get("quantization_config")):
        saved = str(config.get("dtype") or config.get("torch_dtype"))
        size = size * _WIDTHS[settings.dtype] // _WIDTHS.get(saved, 4)
    if checkpoint.is_vision and settings.backend in ("lm", "optiq"):
        check_fits(size, settings.memory, _KEPT_AS_TEXT)
    else:
        # Files larger than the whole device leave no room to run, whatever loading drops.
        check_fits(size, settings.memory, _KEPT if settings.memory else 1)
