"""The tokenizer that transformers would build, without importing transformers on most starts.

AutoTokenizer rebuilds some pipelines instead of trusting tokenizer.json, so only it knows the
right one. Its answer is kept in the user's cache folder, under a hash of everything it read.
"""

import importlib.util
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import xxhash
from tokenizers import Tokenizer

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.model_files import without_boms
from mlx_driver.utils.user_cache import remembered

_FORMAT = 1
_FILES = ("*token*", "*vocab*", "merges.txt", "tekken.json", "*.model", "*.py")
# What AutoTokenizer takes from config.json. Sizes and quantisation leave the tokenizer alone.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "auto_map", "transformers_version")


class _Entry(msgspec.Struct):
    pipeline: bytes
    named_tokens: dict[str, str]


def load_tokenizer(
    folder: Path, model_config: dict[str, Any], trust_remote_code: bool
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its named tokens such as `bos_token`."""
    saved = remembered(
        "tokenizers",
        _key(folder, model_config, trust_remote_code),
        lambda: msgspec.msgpack.encode(_resolve(folder, trust_remote_code)),
    )
    entry = msgspec.msgpack.decode(saved, type=_Entry)
    tokenizer = Tokenizer.from_buffer(entry.pipeline)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, entry.named_tokens


def _key(folder: Path, model_config: dict[str, Any], trust_remote_code: bool) -> str:
    files = sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})
    # This file holds transformers' version, and is quicker to read than the package metadata.
    if (spec := importlib.util.find_spec("transformers")) and spec.origin:
        files.append(Path(spec.origin))
    facts = [
        _FORMAT,
        tokenizers.__version__,
        trust_remote_code,
        [model_config.get(key) for key in _CONFIG_KEYS],
        [(path.name, xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files],
    ]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(facts))


def _resolve(folder: Path, trust_remote_code: bool) -> _Entry:
    from transformers import AutoTokenizer

    # An explicit False is what keeps transformers from asking on stdin.
    try:
        with without_boms(folder) as readable:
            resolved = AutoTokenizer.from_pretrained(
                readable, trust_remote_code=trust_remote_code, local_files_only=True
            )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise DriverError("it is code that runs only with --trust-remote-code") from error
    backend = getattr(resolved, "backend_tokenizer", None)
    if backend is None:
        raise DriverError(f"{type(resolved).__name__} has no tokenizer.json form")
    # With no vocabulary file, transformers builds a tokenizer of the named tokens alone.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise DriverError("no vocabulary found; tokenizer.json is missing")
    named = {name: text for name, text in resolved.special_tokens_map.items() if type(text) is str}
    return _Entry(backend.to_str().encode(), named)
