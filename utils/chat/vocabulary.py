"""What a model folder says about text: its tokenizer, its stop tokens and its chat templates."""

import importlib.util
import json
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import AddedToken, Tokenizer

from mlx_driver.utils.chat.tokenizer_cache import load_tokenizer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.user_cache import remembered


@dataclass(frozen=True)
class Vocabulary:
    """Several threads share `tokenizer`, so nothing may change its settings."""

    tokenizer: Tokenizer
    size: int
    eos_ids: frozenset[int]
    bos_id: int | None
    # tokenizer_config.json, and config.json with its text_config laid over it.
    config: dict[str, Any]
    model_config: dict[str, Any]
    added_tokens: dict[str, AddedToken]
    # bos_token, eos_token and the like, as templates know them.
    named_tokens: dict[str, str]
    # Sources by name: "default", and sometimes "tool_use".
    templates: dict[str, str]
    # Set when the template is one of mlx-lm's Python modules instead of Jinja.
    template_module: Path | None

    @property
    def template(self) -> str | None:
        """The source of the template that shows most of the model's markup."""
        return self.templates.get("tool_use") or self.templates.get("default")

    @staticmethod
    def load(folder: Path, trust_remote_code: bool) -> "Vocabulary":
        try:
            return _load(folder, trust_remote_code)
        except Exception as error:  # tokenizers raises bare Exceptions.
            cause = " ".join(str(error).split())[:300]
            raise DriverError(
                f"cannot load the tokenizer in {folder}: {cause}", "load_failed"
            ) from error


def _load(folder: Path, trust_remote_code: bool) -> Vocabulary:
    if not folder.is_dir():
        raise DriverError("no such folder")
    model = _read_object(folder / "config.json")
    text_model = model.get("text_config") or {}
    generation = _read_object(folder / "generation_config.json")
    config = _read_object(folder / "tokenizer_config.json")
    tokenizer, named = load_tokenizer(folder, model, trust_remote_code)
    added = tokenizer.get_added_tokens_decoder()
    defaults = _architecture_defaults(model.get("model_type"))

    templates = _jinja_templates(folder, config)
    module = _python_template(
        config.get("chat_template_type", None if templates else defaults.get("chat_template_type"))
    )
    if module:
        templates = {"default": module.read_text("utf-8")}

    size = _size(tokenizer, max(added, default=-1))
    stated = [source.get("eos_token_id") for source in (model, text_model, generation)]
    stated.append(defaults.get("eos_token_ids"))
    endings = (named.get("eos_token"), named.get("eoi_token"), "<end_of_turn>")
    stated += [tokenizer.token_to_id(text) for text in endings if text]
    eos_ids = [one for some in stated for one in (some if isinstance(some, list) else [some])]
    return Vocabulary(
        tokenizer=tokenizer,
        size=size,
        eos_ids=frozenset(one for one in eos_ids if type(one) is int and 0 <= one < size),
        bos_id=tokenizer.token_to_id(named["bos_token"]) if "bos_token" in named else None,
        config=config,
        model_config=model | text_model,
        added_tokens={token.content: token for token in added.values()},
        named_tokens=named,
        templates=templates,
        template_module=module,
    )


def _size(tokenizer: Tokenizer, last_added: int) -> int:
    """The highest id plus one. Listing a vocabulary is slow, and needed only if it has gaps."""
    count = tokenizer.get_vocab_size(with_added_tokens=False)
    if None in map(tokenizer.model.id_to_token, range(count)):
        count = max(tokenizer.get_vocab().values()) + 1
    return max(count, last_added + 1)


def _read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        # Not msgspec: configs hold Infinity and NaN.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DriverError(f"{path.name} is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise DriverError(f"{path.name} is not a JSON object")
    return content


def _jinja_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    found = {name: path.read_text("utf-8-sig") for name, path in files.items() if path.exists()}
    stated = (
        found
        or _read_object(folder / "chat_template.json").get("chat_template")
        or config.get("chat_template")
        or {}
    )
    if isinstance(stated, str):
        stated = {"default": stated}
    elif isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in stated}
    templates = {name: stated[name] for name in files if stated.get(name)}
    if templates:
        templates.setdefault("default", next(iter(templates.values())))
    return templates


def _python_template(kind: object) -> Path | None:
    if not kind:
        return None
    module = _mlx_lm_file("chat_templates", kind)
    if module is None:
        raise DriverError(f"mlx-lm has no chat_template_type {kind!r}")
    # Some of these modules only describe the model's replies.
    return module if "apply_chat_template" in runpy.run_path(str(module)) else None


def _mlx_lm_file(package: str, name: object) -> Path | None:
    """Where one of mlx-lm's modules lies. Importing it would import MLX and transformers."""
    spec = importlib.util.find_spec("mlx_lm")
    if not (spec and spec.origin and isinstance(name, str) and name.isidentifier()):
        return None
    path = Path(spec.origin).parent / package / f"{name}.py"
    return path if path.exists() else None


def _architecture_defaults(model_type: object) -> dict[str, Any]:
    """The tokenizer settings that mlx-lm supplies for checkpoints that lack them.

    Reading them imports MLX, so they are kept in the user's cache, as the tokenizer is.
    """
    if (path := _mlx_lm_file("models", model_type)) is None:
        return {}

    def read() -> bytes:
        module = importlib.import_module(f"mlx_lm.models.{model_type}")
        return json.dumps(getattr(module, "TOKENIZER_DEFAULTS", {})).encode()

    try:
        key = xxhash.xxh3_128_hexdigest(path.read_bytes())
        return dict(json.loads(remembered("tokenizer-defaults", key, read)))
    except (ImportError, ValueError):
        return {}  # If MLX cannot be imported, loading the weights says why.
