"""Stock mlx-lm, one sequence at a time, in float32."""

import functools

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step


@functools.cache
def stock(model):
    network, tokenizer = load(str(model))
    network.set_dtype(mx.float32)
    return network, tokenizer


def greedy(model, prompt, count):
    network, tokenizer = stock(model)
    tokens = []
    for token, _ in generate_step(mx.array(prompt), network, max_tokens=count):
        if token in tokenizer.eos_token_ids:
            break
        tokens.append(token)
    return tokens


def logprobs(model, prompt):
    """Of the token after `prompt`, with no cache."""
    logits = stock(model)[0](mx.array(prompt)[None])[0, -1]
    return logits - mx.logsumexp(logits)
