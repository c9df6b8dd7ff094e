"""Stock mlx-lm, one sequence at a time, in float32."""

import functools

import mlx.core as mx
import numpy as np
from mlx_lm import load
from mlx_lm.generate import generate_step

from tests.unpatched import unpatched


@functools.cache
def _stock(model):
    network, tokenizer = load(str(model))
    network.set_dtype(mx.float32)
    return network, tokenizer


@unpatched
def greedy(model, prompt, count):
    network, tokenizer = _stock(model)
    tokens = []
    for token, _ in generate_step(mx.array(prompt), network, max_tokens=count):
        if token in tokenizer.eos_token_ids:
            break
        tokens.append(token)
    return tokens


@unpatched
def logits(model, ids):
    """Row n is for the token after ids[n]. No cache is used."""
    return np.array(_stock(model)[0](mx.array(ids)[None])[0])


def all_logprobs(model, ids):
    rows = logits(model, ids)
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def logprobs(model, prompt):
    """Of the token after `prompt`."""
    return all_logprobs(model, prompt)[-1]
