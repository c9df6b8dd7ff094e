"""Finds how an architecture that is not in families.py can take its images.

Each way is tried on a small prompt, against the one that is right for all: see `Sealed`.
"""

import base64
import io
from collections.abc import Callable
from enum import Enum
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mlx_driver.backends.model import probe
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.media import Media
from mlx_driver.backends.model.vision.media import Inputs
from mlx_driver.backends.model.vision.tower import Tower

Encoded = tuple[list[int], Media]

COMPARED = 24  # The last positions of the prompt, which reach back into its last image.
CHUNKS = 5


class Way(Enum):
    """The values are the names that `stats` gives these shortcuts."""

    SEPARATE = "separate images"  # Each is a piece of its own, as in the listed families.
    JOINT = "cached images"  # A prompt's images are one piece.
    SEALED = None


def sample_image(index: int) -> str:
    """A data URL. The images differ in shape, since processors pad them to each other."""
    rng, file = np.random.default_rng(index), io.BytesIO()
    colours = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
    colours.resize(((112, 84), (56, 112))[index]).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Sample(NamedTuple):
    """A prompt for the trial. Each way's encoding of it may fail."""

    inputs: Inputs
    sealed: Callable[[], Encoded]
    ways: dict[Way, Callable[[], Encoded]]


class Trial:
    """For the handlers' threads. It does its work on the engine's, between steps."""

    def __init__(
        self,
        tower: Tower,
        model_probe: probe.Probe,
        takes_positions: bool,
        on_engine: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._tower, self._probe, self._on_engine = tower, model_probe, on_engine
        self._takes_positions = takes_positions

    @cached_property
    def is_causal(self) -> bool:
        return bool(self._on_engine(self._probe.is_causal))

    @cached_property
    def chunks_text(self) -> bool:
        return bool(self._on_engine(self._tower.chunks_text))

    def length(self, inputs: Inputs) -> int:
        count: int = self._on_engine(lambda: self._tower.length(inputs))
        return count

    def best(self, sample: Sample) -> Way:
        expected = None
        for way, encode in sample.ways.items():
            try:
                positions = self._takes_positions and way is Way.SEPARATE
                failure = self._on_engine(partial(self._tower.objection, sample.inputs, positions))
                if failure is None:
                    expected = expected or self._read(*sample.sealed())
                    failure = _difference(self._read(*encode()), expected)
            except Exception as error:  # A model or its processor may object in any way.
                failure = f"{type(error).__name__}: {error}"
            if self._on_engine(partial(self._probe.record, str(way.value), failure)):
                return way
        return Way.SEALED

    def _read(self, ids: list[int], media: Media) -> tuple[list[int], Any]:
        """The ids and the last logits of a prompt that is cut wherever the engine might cut it."""
        forward = self._probe.forward
        state, first, logits = (
            self._on_engine(forward.new_pool).new_state(),
            len(ids) - COMPARED,
            [],
        )

        def feed() -> None:
            start = state.length
            stop = media.chunk_end(start, min(start + len(ids) // CHUNKS + 1, len(ids)))
            outputs = max(stop - max(start, first), 0)
            own = probe.run(forward, [Feed(state, ids[start:stop], outputs, media)])
            logits.extend([np.array(own)] if outputs else [])

        while state.length < len(ids):
            self._on_engine(feed)
        return ids, logits


def _difference(found: tuple[list[int], Any], expected: tuple[list[int], Any]) -> str | None:
    if len(found[0]) != len(expected[0]):
        return "the prompt has other tokens"
    return None if probe.agree(found[1], expected[1]) else "the logits differ"
