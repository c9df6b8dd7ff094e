"""What is timed, at which size, and on which peers.

Each round of each peer has a new process and an empty cache folder, so nothing is remembered from
another round. A peer that is slow on a CPU gets the small sizes, and the driver runs those too.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Literal

from benchmarks import agent
from benchmarks.peers.base import Answer, Ask, Failure, Peer
from benchmarks.results import Reading, Readings, reading
from benchmarks.texts import Ruler, Texts, message

Model = Literal["main", "4-bit", "larger", "tiny", "hybrid", "vision", "one-tile"]


@dataclass(frozen=True)
class Workload:
    """`too_slow` are the peers that join on a GPU or with --full. `quick` gives all every round."""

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


def _decoding(*answers: Answer) -> Reading:
    tokens = sum(answer.generated - 1 for answer in answers)
    seconds = sum(answer.last - answer.first for answer in answers)
    if tokens < 4 or not seconds:
        raise Failure("the reply was too short to time")
    return reading(tokens / seconds, "tok/s", *answers)


def _prefill(answer: Answer) -> Reading:
    return reading((answer.prompt_tokens - answer.cached_tokens) / answer.first, "tok/s", answer)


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
    readings = {"greedy": _decoding(peer.one(Ask([message("user", texts.prose[0])], tokens)))}
    if top_p:
        ask = Ask([message("user", texts.prose[1])], tokens, temperature=0.8, top_p=0.9)
        readings["top-p"] = _decoding(peer.one(ask))
    return readings


def prefill(peer: Peer, texts: Texts, ruler: Ruler, *, tokens: int, reply: int = 1) -> Readings:
    answer = peer.one(_briefed(texts, ruler, tokens, texts.prose[0], reply))
    readings = {"prefill": _prefill(answer)}
    if reply > 1:
        readings["greedy"] = _decoding(answer)
    if peak := peer.peak_memory():
        readings["peak memory"] = reading(peak / 1e6, "MB")
    return readings


def long_prefix(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    asks = (_briefed(texts, ruler, 2000, question, 1) for question in texts.questions)
    cold = peer.one(next(asks))
    decoded = peer.one(_briefed(texts, ruler, 2000, texts.prose[0], 48))
    warm = peer.one(next(asks))
    peer.restart()
    peer.wait_until_loaded()
    restored = peer.one(next(asks))
    return {
        "prefill": _prefill(cold),
        "greedy": _decoding(decoded),
        "first token, cold": reading(cold.first, "s", cold),
        "first token, from memory": reading(warm.first, "s", warm),
        "first token, after a restart": reading(restored.first, "s", restored),
    }


def concurrent(peer: Peer, texts: Texts, ruler: Ruler, *, prefix: int, tokens: int) -> Readings:
    asks = [_briefed(texts, ruler, prefix, question, tokens) for question in texts.questions]
    start = perf_counter()
    answers = peer.ask(asks)
    rate = sum(answer.generated for answer in answers) / (perf_counter() - start)
    return {"throughput": reading(rate, "tok/s", *answers)}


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

WORKLOADS = {
    "agent": Workload(
        "2,000-token system prompt with tools, 12 turns, 4 parallel side requests, one restart",
        partial(agent.run, system=2000, turns=12, side_tokens=32),
        f"{FAST} {BLAS} python serve",
        f"{STOCK} driver-no-speculation node mlx-lm-uncached",
        speculate=True,
        durable=True,
        parallel=4,
    ),
    "agent-small": Workload(
        "200-token system prompt, 3 turns, 2 parallel side requests, one restart",
        partial(agent.run, system=200, turns=3, side_tokens=12),
        f"{FAST} node python serve mlx-lm",
        f"{BLAS} mlx-lm-server mlx-lm-uncached",
        speculate=True,
        durable=True,
        parallel=2,
    ),
    "start-up": Workload(
        "from spawn until it serves (the driver: capabilities; mlx-lm: import and `load`)",
        start_up,
        f"{FAST} cli mlx-lm",
        started=False,
        quick=True,
    ),
    "prefill": Workload(
        "a cold prompt of about 512 tokens",
        partial(prefill, tokens=488),
        f"{FAST} mlx-lm",
        f"{BLAS} mlx-lm-server",
    ),
    "decode": Workload(
        "48 tokens after a short prompt, speculation off",
        partial(decode, tokens=48, top_p=True),
        f"{FAST} node mlx-lm",
        f"{BLAS} mlx-lm-server",
    ),
    "long-prefix": Workload(
        "2,000-token prefix and a question, speculation off; model load excluded",
        long_prefix,
        FAST,
        f"{STOCK} {BLAS}",
        durable=True,
    ),
    "batch": Workload(
        "8 short requests at once, 48 tokens each, speculation off",
        partial(concurrent, prefix=4, tokens=48),
        f"{FAST} driver-serial",
        f"{BLAS} mlx-lm-server",
        parallel=8,
    ),
    "shared-prefix": Workload(
        "8 requests at once with a cold 256-token prefix, 32 tokens each",
        partial(concurrent, prefix=256, tokens=32),
        f"{FAST} {BLAS}",
        "mlx-lm-server",
        speculate=True,
        parallel=8,
    ),
    "rewrite": Workload(
        "2 passages copied with one word changed",
        rewrite,
        SPECULATING,
        "mlx-lm",
        speculate=True,
    ),
    "extract": Workload(
        "3 records of 7 fields under a schema (mlx-lm has none, and is only asked for JSON)",
        extract,
        SPECULATING,
        "mlx-lm",
        speculate=True,
    ),
    "prose": Workload("3 free texts of 80 tokens", prose, SPECULATING, "mlx-lm", speculate=True),
    "beams": Workload(
        "20 beams, 32 tokens (mlx-lm: a loop without a cache)",
        partial(beams, width=20, tokens=32),
        "driver",
        "mlx-lm",
    ),
    "beams-small": Workload(
        "4 beams, 3 tokens (mlx-lm: a loop without a cache)",
        partial(beams, width=4, tokens=3),
        "driver mlx-lm",
    ),
    "4-bit": Workload(
        "4-bit weights (llama-server: q4_0): about 512 tokens in, 64 out, speculation off",
        partial(prefill, tokens=488, reply=64),
        FAST,
        "mlx-lm",
        model="4-bit",
    ),
    "4-bit-small": Workload(
        "4-bit weights: 32 tokens after a short prompt, speculation off",
        partial(decode, tokens=32),
        "driver mlx-lm",
        model="4-bit",
    ),
    "larger": Workload(
        "the larger model: about 512 tokens in, 32 out, speculation off",
        partial(prefill, tokens=488, reply=32),
        FAST,
        "mlx-lm",
        model="larger",
    ),
    "larger-small": Workload(
        "the larger model: about 32 tokens in, 12 out, speculation off",
        partial(prefill, tokens=8, reply=12),
        "driver mlx-lm",
        model="larger",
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
    "hybrid": Workload(
        "a random Qwen3-Next of 8 layers of 512: about 256 tokens in, 32 out, speculation off",
        partial(prefill, tokens=166, reply=32),
        "driver mlx-lm",
        model="hybrid",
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
