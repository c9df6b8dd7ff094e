"""Diagnostics. They go to stderr, one line each."""

import contextlib
import os
import sys


def note(message: str) -> None:
    # A host that closed stderr still gets its replies.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"mlx-driver: {' '.join(message.splitlines())}\n")


def debug(message: str) -> None:
    """Log under MLX_DEBUG only. Anything that holds users' text goes through here."""
    if os.environ.get("MLX_DEBUG"):
        note(message)
