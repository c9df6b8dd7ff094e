"""How far the driver's next-token distributions lie from those of a float32 run, beside stock's.

The texts are prose from Python's reference manual and code from its standard library. The reference
is stock MLX with the same weights, dequantised and widened. Logits are read inside this process,
since the protocol gives only a few of them.
"""

import argparse
import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
from mlx_lm.utils import dequantize_model, load_model
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.models import locate
from benchmarks.steps import start
from mlx_driver.backends.model.base import Feed

TOKENS = 64  # Of each text. On a CPU, stock MLX reads one or two a second at 1.7B.
Logits = list[NDArray[np.float32]]


def _stock(folder: Path, texts: list[list[int]], widened: bool) -> Logits:
    model = load_model(folder, lazy=True)[0]
    if widened:
        model.set_dtype(mx.float32)
        dequantize_model(model).set_dtype(mx.float32)
    return [np.array(model(mx.array([ids]))[0].astype(mx.float32)) for ids in texts]


def _driver(folder: Path, texts: list[list[int]]) -> Logits:
    runner = start(folder)
    return [np.array(runner.forward([Feed(runner.new_state(), x, len(x))])[0]) for x in texts]


def divergence(expected: Logits, got: Logits) -> float:
    """The mean KL divergence, in nats a token."""
    rows = (np.concatenate(each, dtype=np.float64) for each in (expected, got))
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in rows)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def measure(folder: Path, tokens: int = TOKENS) -> dict[str, float]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sources = topics["execmodel"], inspect.getsource(textwrap.TextWrapper)[2500:]
    texts = [tokenizer.encode(source).ids[:tokens] for source in sources]
    exact = _stock(folder, texts, widened=True)
    mx.clear_cache()
    stock = divergence(exact, _stock(folder, texts, widened=False))
    return {"mlx-lm": stock, "driver": divergence(exact, _driver(folder, texts))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of each of the two texts")
    args = parser.parse_args()
    for peer, nats in measure(locate(args.model), args.tokens).items():
        print(f"{peer} {nats:.3e}")
