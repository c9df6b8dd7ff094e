"""The tokenizer that transformers would build, without importing transformers on most starts.

AutoTokenizer rebuilds some pipelines instead of trusting tokenizer.json, so only it knows the
right one. Its answer is kept in the user's cache folder, under a hash of everything it read.
"""

import contextlib
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import xxhash
from tokenizers import Tokenizer

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.paths import cache_folder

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
    path = cache_folder() / "tokenizers" / _key(folder, model_config, trust_remote_code)
    entry = _read(path)
    if entry is None:
        entry = _resolve(folder, trust_remote_code)
        with contextlib.suppress(OSError):
            _write(path, entry)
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
        resolved = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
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


def _read(path: Path) -> _Entry | None:
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return None
    checksum, body = data[:16], data[16:]
    if checksum != xxhash.xxh3_128_digest(body):
        return None
    return msgspec.msgpack.decode(body, type=_Entry)


def _write(path: Path, entry: _Entry) -> None:
    body = msgspec.msgpack.encode(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(xxhash.xxh3_128_digest(body) + body)
        os.replace(draft, path)
