"""What is timed, at which size, and on which peers.

Each round of each peer has a new process and an empty cache folder, so nothing is remembered from
another round. Stock MLX is too slow on a CPU for the main model, so it meets the driver on a small
one. On a GPU that is the main model too.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Literal

from benchmarks import agent, gpu, retrieval, tool_loop
from benchmarks.peers.base import Ask, Peer
from benchmarks.rates import decoding, prefilling, throughput
from benchmarks.results import Readings, reading
from benchmarks.texts import Ruler, Texts, message

Model = Literal[
    "main",
    "4-bit",
    "small",
    "small-4-bit",
    "medium",
    "medium-4-bit",
    "large",
    "large-4-bit",
    "llama-3b",
    "llama-3b-bf16",
    "qwen3-30b-a3b",
    "gpt-oss-20b",
    "qwen3.5-4b",
    "tiny",
    "tiny-deep",
    "tiny-hybrid",
    "vision",
    "one-tile",
    "embedder",
]


@dataclass(frozen=True)
class Workload:
    """`too_slow` are the peers that join on a GPU or with --full. `quick` gives all every round.

    One that takes minutes runs `once`, unless rounds are asked for.
    """

    about: str
    run: Callable[[Peer, Texts, Ruler], Readings]
    peers: str
    too_slow: str = ""
    model: Model = "main"
    speculate: bool = False
    durable: bool = False
    parallel: int = 1
    started: bool = True
    quick: bool = False
    once: bool = False


def _briefed(texts: Texts, ruler: Ruler, system: int, user: str, reply: int) -> Ask:
    return Ask([message("system", ruler.cut(texts.system, system)), message("user", user)], reply)


def start_up(peer: Peer, texts: Texts, _: Ruler) -> Readings:
    start = perf_counter()
    peer.start()
    serving = perf_counter() - start
    answer = peer.one(Ask([message("user", texts.prose[0])], 1))
    readings = {"first token": reading(serving + answer.first, "s", answer)}
    return {"serving": reading(serving, "s")} | readings if peer.running else readings


def decode(peer: Peer, texts: Texts, _: Ruler, *, tokens: int, top_p: bool = False) -> Readings:
    readings = {"greedy": decoding(peer.one(Ask([message("user", texts.prose[0])], tokens)))}
    if top_p:
        ask = Ask([message("user", texts.prose[1])], tokens, temperature=0.8, top_p=0.9)
        readings["top-p"] = decoding(peer.one(ask))
    return readings


def prefill(peer: Peer, texts: Texts, ruler: Ruler, *, tokens: int, reply: int = 1) -> Readings:
    answer = peer.one(_briefed(texts, ruler, tokens, texts.prose[0], reply))
    readings = {"prefill": prefilling(answer)}
    if reply > 1:
        readings["greedy"] = decoding(answer)
    if peak := peer.peak_memory():
        readings["peak memory"] = reading(peak / 1e6, "MB")
    return readings


def plain(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    peer.settle()
    return prefill(peer, texts, ruler, tokens=488, reply=32)


def long_prefix(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    asks = (_briefed(texts, ruler, 2000, question, 1) for question in texts.questions)
    cold = peer.one(next(asks))
    decoded = peer.one(_briefed(texts, ruler, 2000, texts.prose[0], 48))
    warm = peer.one(next(asks))
    peer.restart()
    peer.wait_until_loaded()
    restored = peer.one(next(asks))
    return {
        "prefill": prefilling(cold),
        "greedy": decoding(decoded),
        "first token, cold": reading(cold.first, "s", cold),
        "first token, from memory": reading(warm.first, "s", warm),
        "first token, after a restart": reading(restored.first, "s", restored),
    }


def concurrent(peer: Peer, texts: Texts, ruler: Ruler, *, prefix: int, tokens: int) -> Readings:
    asks = [_briefed(texts, ruler, prefix, question, tokens) for question in texts.questions]
    return {"throughput": throughput(peer, asks)}


def _in_turn(peer: Peer, asks: list[Ask]) -> Readings:
    """The prompt goes first, alone: text that a schema forces can arrive before it is read."""
    pairs = [(peer.one(Ask(ask.messages, 1)), peer.one(ask)) for ask in asks]
    prompts, replies = zip(*pairs, strict=True)
    read, written = (sum(answer.last for answer in each) for each in (prompts, replies))
    rate = sum(reply.generated for reply in replies) / written
    return {
        "decode": reading(rate, "tok/s", *replies),
        "prefill": reading(read, "s", *prompts),
    }


def rewrite(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    edits = texts.rewrites
    return _in_turn(peer, [Ask([message("user", e.user)], ruler.count(e.reply)) for e in edits])


def extract(peer: Peer, texts: Texts, _: Ruler) -> Readings:
    record = texts.record
    order = f"Read {record.description}. Reply in JSON, with {json.dumps(list(record.fields))}."
    chats = ([message("system", order), message("user", source)] for source in texts.sources)
    return _in_turn(peer, [Ask(chat, 96, schema=record.schema()) for chat in chats])


def prose(peer: Peer, texts: Texts, _: Ruler) -> Readings:
    return _in_turn(peer, [Ask([message("user", prompt)], 80) for prompt in texts.prose])


def beams(peer: Peer, texts: Texts, ruler: Ruler, *, width: int, tokens: int) -> Readings:
    ask = _briefed(texts, ruler, 2, texts.prose[0], tokens)
    ask.beams = width
    return {"search": reading(peer.one(ask).last, "s")}


def image(peer: Peer, texts: Texts, _: Ruler) -> Readings:
    from PIL import Image, ImageDraw

    path, picture = peer.setup.scratch / "picture.png", Image.new("RGB", (768, 512), "skyblue")
    ImageDraw.Draw(picture).ellipse((80, 60, 280, 260), "gold")
    ImageDraw.Draw(picture).rectangle((420, 280, 680, 512), "firebrick")
    picture.save(path)
    history, answers = [], []
    for number, question in enumerate(texts.image_questions):
        parts = [{"type": "image"}] * (number == 0) + [{"type": "text", "text": question}]
        history.append(message("user", parts))
        answers.append(peer.one(Ask(history, 4, image=str(path))))
        history.append(message("assistant", [{"type": "text", "text": "A sun and a wall."}]))
    cold, *later = answers
    follow_up = sum(answer.first for answer in later) / len(later)
    return {
        "first token, cold": reading(cold.first, "s", cold),
        "first token, follow-up": reading(follow_up, "s", *later),
    }


FAST = "driver llama-server"
STOCK = "mlx-lm mlx-lm-server"
BLAS = "mlx-lm-server-blas"
SPECULATING = f"{FAST} driver-no-speculation"

PLAIN = "about 512 tokens in, 32 out, speculation off, once it is idle"
AGENT = "2,000-token system prompt with tools, 12 turns, 4 parallel side requests, one restart"


def _plain(about: str, model: Model) -> Workload:
    return Workload(f"{about}: {PLAIN}", plain, FAST, model=model)


def _agent(about: str, model: Model, peers: str = FAST, too_slow: str = "") -> Workload:
    run = partial(agent.run, system=2000, turns=12, side_tokens=32)
    about = f"{about}: {AGENT}"
    return Workload(about, run, peers, too_slow, model, speculate=True, durable=True, parallel=4)


def _speculating(about: str, run: Callable[[Peer, Texts, Ruler], Readings]) -> Workload:
    return Workload(f"4 bits: {about}", run, SPECULATING, "mlx-lm", "4-bit", speculate=True)


GPU_SHAPES: dict[Model, str] = {
    "llama-3b-bf16": "Llama 3.2 3B, random bf16 weights",
    "llama-3b": "Llama 3.2 3B, random 4-bit weights",
    "qwen3-30b-a3b": "12 layers of Qwen3-30B-A3B, random 4-bit weights",
    "qwen3.5-4b": "Qwen3.5-4B, random 4-bit weights",
}


def _on_gpu(model: Model, about: str) -> dict[str, Workload]:
    """Stock MLX would take hours on a CPU, so there these run only with --full."""
    rows = {
        "one": ("one stream, speculation off", gpu.one_stream, "driver mlx-lm"),
        "speculating": ("one stream, speculation at its default", gpu.speculating, "driver mlx-lm"),
        "streams": ("8 and 32 streams, 128 tokens each", gpu.streams, "driver mlx-lm-batch"),
        "branches": (
            "8 branches of a cached 8,000-token prefix, 64 tokens each",
            gpu.branches,
            "driver-metered mlx-lm-server-metered",
        ),
    }
    return {
        f"gpu-{model}-{name}": Workload(
            f"{about}: {text}", run, "", peers, model, name == "speculating"
        )
        for name, (text, run, peers) in rows.items()
    }


GPU_WORKLOADS = {
    name: each for shape in GPU_SHAPES.items() for name, each in _on_gpu(*shape).items()
} | {"gpu-agent": _agent(GPU_SHAPES["llama-3b"], "llama-3b", "", "driver mlx-lm-server")}

WORKLOADS = {
    **GPU_WORKLOADS,
    "16-bit": _plain("16 bits", "main"),
    "4-bit": _plain("4 bits (llama-server: q4_0)", "4-bit"),
    "agent": _agent("16 bits", "main", FAST, f"{STOCK} driver-no-speculation"),
    "agent-4-bit": _agent("4 bits", "4-bit", FAST, f"{STOCK} driver-no-speculation"),
    "start-up": Workload(
        "4 bits: from spawn until it serves (the driver: capabilities)",
        start_up,
        f"{FAST} cli",
        model="4-bit",
        started=False,
    ),
    "long-prefix": Workload(
        "4 bits: 2,000-token prefix and a question, speculation off; model load excluded",
        long_prefix,
        FAST,
        STOCK,
        "4-bit",
        durable=True,
    ),
    "batch": Workload(
        "4 bits: 8 short requests at once, 48 tokens each, speculation off",
        partial(concurrent, prefix=4, tokens=48),
        f"{FAST} driver-serial",
        "mlx-lm-server",
        "4-bit",
        parallel=8,
    ),
    "shared-prefix": Workload(
        "4 bits: 8 requests at once with a cold 256-token prefix, 32 tokens each",
        partial(concurrent, prefix=256, tokens=32),
        FAST,
        "mlx-lm-server",
        "4-bit",
        speculate=True,
        parallel=8,
    ),
    "rewrite": _speculating("2 passages copied with one word changed", rewrite),
    "extract": _speculating(
        "3 records of 7 fields under a schema (mlx-lm is only asked for JSON)", extract
    ),
    "prose": _speculating("3 free texts of 80 tokens", prose),
    "beams": Workload(
        "4 bits: 20 beams, 32 tokens (mlx-lm: a loop without a cache)",
        partial(beams, width=20, tokens=32),
        "driver",
        "mlx-lm",
        "4-bit",
    ),
    "medium": _plain("the medium model, 16 bits", "medium"),
    "medium-4-bit": _plain("the medium model, 4 bits", "medium-4-bit"),
    "agent-medium": _agent("the medium model, 16 bits", "medium"),
    "large": _plain("the large model, 16 bits", "large"),
    "large-4-bit": _plain("the large model, 4 bits", "large-4-bit"),
    "tool-loop": Workload(
        "the large model, 4 bits: 11 tools, 5 turns of real replies of up to 400 tokens",
        partial(tool_loop.run, turns=5, tokens=400),
        SPECULATING,
        model="large-4-bit",
        speculate=True,
        once=True,
    ),
    "experts": _plain("12 layers of Qwen3-30B-A3B, random 4-bit weights", "qwen3-30b-a3b"),
    "experts-mxfp4": _plain("8 layers of gpt-oss-20b, random mxfp4 experts", "gpt-oss-20b"),
    "hybrid": _plain("Qwen3.5-4B, random 4-bit weights", "qwen3.5-4b"),
    "agent-stock": _agent("the small model", "small", f"driver {BLAS}", f"{STOCK} mlx-lm-uncached"),
    "agent-clients": _agent("the small model", "small", "driver node python serve"),
    "agent-small": Workload(
        "the small model: 200-token system prompt, 3 turns, 2 parallel side requests, one restart",
        partial(agent.run, system=200, turns=3, side_tokens=12),
        f"{FAST} mlx-lm",
        f"{BLAS} mlx-lm-server mlx-lm-uncached",
        "small",
        speculate=True,
        durable=True,
        parallel=2,
    ),
    "start-up-small": Workload(
        "the small model: from spawn until it serves (mlx-lm: import and `load`)",
        start_up,
        f"{FAST} cli mlx-lm",
        model="small",
        started=False,
        quick=True,
    ),
    "prefill": Workload(
        "the small model: a cold prompt of about 512 tokens",
        partial(prefill, tokens=488),
        f"{FAST} mlx-lm",
        f"{BLAS} mlx-lm-server",
        "small",
    ),
    "decode": Workload(
        "the small model: 48 tokens after a short prompt, speculation off",
        partial(decode, tokens=48, top_p=True),
        f"{FAST} mlx-lm",
        f"{BLAS} mlx-lm-server",
        "small",
    ),
    "decode-4-bit": Workload(
        "the small model, 4 bits: 32 tokens after a short prompt, speculation off",
        partial(decode, tokens=32),
        f"{FAST} mlx-lm",
        model="small-4-bit",
    ),
    "beams-small": Workload(
        "the small model: 4 beams, 3 tokens (mlx-lm: a loop without a cache)",
        partial(beams, width=4, tokens=3),
        "driver mlx-lm",
        model="small",
    ),
    "overhead": Workload(
        "a tiny random model, where Python's time per step dominates: 512 tokens out",
        partial(prefill, tokens=128, reply=512),
        "driver driver-stock-ops mlx-lm",
        model="tiny",
        quick=True,
    ),
    "overhead-batch": Workload(
        "the same model: 8 requests at once, 128 tokens each, speculation off",
        partial(concurrent, prefix=4, tokens=128),
        "driver driver-stock-ops mlx-lm-server",
        model="tiny",
        parallel=8,
    ),
    "overhead-deep": Workload(
        "a tiny random model of 28 layers: 8 and 32 streams, 64 tokens each, speculation off",
        partial(gpu.streams, reply=64),
        "driver-stock-ops mlx-lm-batch",
        model="tiny-deep",
        quick=True,
    ),
    "hybrid-small": Workload(
        "a random Qwen3-Next of 8 layers of 512: about 256 tokens in, 32 out, speculation off",
        partial(prefill, tokens=166, reply=32),
        "driver mlx-lm",
        model="tiny-hybrid",
    ),
    "embed": Workload(
        "all-MiniLM-L6-v2: one short text, and 2,000 paragraphs of mixed lengths in one call",
        retrieval.embed,
        "driver-embed driver-embed-bf16 onnxruntime onnxruntime-unbatched llama-server-embed",
        model="embedder",
        started=False,
    ),
    "score": Workload(
        "a new prompt of 1,000 tokens, alone and with four continuations of 10, medians of 5",
        retrieval.score,
        "driver",
    ),
    "image": Workload(
        "a 768x512 image in all its tiles, and 2 follow-up questions",
        image,
        "",
        "driver mlx-vlm",
        model="vision",
    ),
    "image-small": Workload(
        "the same image as one tile, and 2 follow-up questions",
        image,
        "driver mlx-vlm",
        model="one-tile",
    ),
}
