"""What the engine knows of a prompt's images. Nothing here needs MLX."""

from collections.abc import Sized
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Media(Protocol):
    """The images of one prompt, as the backend that will embed them prepared them."""

    bidirectional: bool  # Whether the model makes its own masks for a pass that runs alone.
    # Whether its state holds only for this very prompt. It is then neither cached nor drafted for.
    sealed: bool

    def stamp(self, keys: NDArray[np.int64]) -> None:
        """Replace the ids of image tokens with keys derived from the pixels."""

    def chunk_end(self, start: int, stop: int) -> int:
        """Where a forward pass from `start` ends, given that `stop` was planned."""

    def resume_point(self, position: int) -> int:
        """The latest position up to this one from which cached state can go on."""

    def runs_alone(self, start: int, tokens: Sized) -> bool:
        """Whether these positions need a forward pass of their own."""
