"""Checks a request's options against the model, and fills in their defaults."""

import secrets
from typing import Any

from mlx_driver.backends.engine.job import Generation, Sampling
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import Options

_SAMPLING = {"temperature": 1.0, "top_p": 0.0, "top_k": 0, "min_p": 0.0}


def resolve(options: Options, checkpoint: Checkpoint, prompt_length: int) -> Generation:
    stops = [options.stop] if isinstance(options.stop, str) else options.stop
    enforce("stop_strings", len(stops), "options.stop")
    enforce("stop_string_length", max(map(len, stops), default=0), "options.stop")
    enforce("beams", options.num_beams, "options.num_beams")
    enforce("beams", options.n, "options.n")
    enforce("logprobs", options.logprobs or 0, "options.logprobs")
    enforce("logprobs", options.prompt_logprobs or 0, "options.prompt_logprobs")
    if 1 < options.num_beams < options.n:
        raise DriverError("options.n: it cannot be more than num_beams")
    if not all(0 <= token < checkpoint.vocab_size for token in options.logit_bias):
        raise DriverError(f"options.logit_bias: ids must be from 0 to {checkpoint.vocab_size - 1}")

    filled: dict[str, Any] = {}
    for name, default in _SAMPLING.items():
        given = getattr(options, name)
        given = checkpoint.generation_config.get(name) if given is None else given
        filled[name] = type(default)(max(given, 0)) if isinstance(given, int | float) else default
    sampling = Sampling(
        **filled,
        repetition_penalty=options.repetition_penalty,
        repetition_context=options.repetition_context_size,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        seed=secrets.randbits(32) if options.seed is None else options.seed,
    )
    room = checkpoint.context_length - prompt_length
    return Generation(
        max_tokens=min(options.max_tokens or room, room),
        sampling=sampling,
        stops=[stop for stop in stops if stop],
        logprobs=options.logprobs,
        candidates=options.n,
        beams=options.num_beams,
        length_penalty=options.length_penalty,
        early_stopping=options.early_stopping,
        speculate=options.speculate,
    )
