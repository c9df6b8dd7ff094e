"""Byte counts as people write and read them."""

import re
from decimal import Decimal

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(I?B|I)?|B)?", re.ASCII)


def parse_size(text: str) -> int:
    """Bytes in `512M`, `1.5GiB` (powers of 1024), `2GB` (powers of 1000) or a plain number."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M, 2GB or 1.5GiB")
    number, prefix, suffix = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1000 if suffix == "B" else 1024) ** power)


def format_size(size: int) -> str:
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {prefix}iB"
    return f"{size} B"
