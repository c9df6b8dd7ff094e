"""Exactly what was verified: the weights, the flags, the libraries and the machine."""

import hashlib
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from msgspec import Struct

from mlx_driver import __version__
from mlx_driver.arguments import flags_from
from mlx_driver.utils.settings import Settings

_LIBRARIES = (
    *("mlx", "mlx-lm", "mlx-vlm", "transformers", "tokenizers"),
    *("jinja2", "llguidance", "numpy", "llvmlite"),
)


class Provenance(Struct):
    model: str
    flags: list[str]
    weights_sha256: dict[str, str]
    versions: dict[str, str]
    platform: str

    def changes(self, then: "Provenance") -> list[str]:
        facts = {"weights": "weights_sha256", "flags": "flags", "platform": "platform"}
        changed = [name for name, key in facts.items() if getattr(self, key) != getattr(then, key)]
        return changed + [
            f"{name} {old} to {self.versions.get(name)}"
            for name, old in then.versions.items()
            if old != self.versions.get(name)
        ]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def provenance(settings: Settings, weight_files: list[Path]) -> Provenance:
    versions = {"mlx-driver": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hashes = {path.name: _sha256(path) for path in weight_files}
    return Provenance(settings.model, flags_from(settings), hashes, versions, platform.platform())
