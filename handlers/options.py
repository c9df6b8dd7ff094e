"""Checks a request's options against the model, and fills in their defaults."""

import secrets
from typing import Any

from msgspec.structs import replace

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import Options

PLAIN_MAX_TOKENS = 1000
_SAMPLING = {"temperature": 1.0, "top_p": 0.0, "top_k": 0, "min_p": 0.0}


def resolve(options: Options, checkpoint: Checkpoint, prompt_length: int, tagged: bool) -> Options:
    stops = [options.stop] if isinstance(options.stop, str) else options.stop
    enforce("stop_strings", len(stops), "options.stop")
    enforce("stop_string_length", max(map(len, stops), default=0), "options.stop")
    enforce("beams", options.num_beams, "options.num_beams")
    enforce("beams", options.n, "options.n")
    enforce("logprobs", options.logprobs or 0, "options.logprobs")
    if 1 < options.num_beams < options.n:
        raise DriverError("options.n: it cannot be more than num_beams")
    if not all(0 <= token < checkpoint.vocab_size for token in options.logit_bias):
        raise DriverError(f"options.logit_bias: ids must be from 0 to {checkpoint.vocab_size - 1}")

    filled: dict[str, Any] = {}
    for name, default in _SAMPLING.items():
        if getattr(options, name) is None:
            given = checkpoint.generation_config.get(name)
            filled[name] = (
                type(default)(max(given, 0)) if isinstance(given, int | float) else default
            )
    room = checkpoint.context_length - prompt_length
    return replace(
        options,
        max_tokens=min(options.max_tokens or (room if tagged else PLAIN_MAX_TOKENS), room),
        seed=secrets.randbits(32) if options.seed is None else options.seed,
        stop=[stop for stop in stops if stop],
        **filled,
    )
