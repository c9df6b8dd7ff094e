"""The headline workload: an agent's loop, with side requests and a restart.

The history is scripted, so every peer reads the same prompts whatever it replied. A reply may be as
long as the scripted one that takes its place. Tools are text in the system prompt and results are
user messages, because small models' templates have no place for either.
"""

import json
from collections import defaultdict
from time import perf_counter
from typing import Any

from benchmarks.peers.base import Answer, Ask, Peer
from benchmarks.results import Readings, reading
from benchmarks.texts import Call, Edit, Ruler, Say, Texts, message, object_schema

PHASES = FIRST, LATER, SIDE, RESTART = (
    "first turn",
    "later turns",
    "side requests",
    "restart and next turn",
)


def _scripted(turn: Call | Say | Edit, texts: Texts) -> tuple[str, dict[str, Any] | None]:
    if not isinstance(turn, Call):
        return turn.reply, None
    schema = {"name": {"const": turn.tool}, "arguments": texts.tools[turn.tool].schema()}
    return json.dumps({"name": turn.tool, "arguments": turn.arguments}), object_schema(schema)


def run(
    peer: Peer, texts: Texts, ruler: Ruler, *, system: int, turns: int, side_tokens: int
) -> Readings:
    history = [message("system", ruler.cut(texts.system, system))]
    aside = [
        Ask([history[0], message("user", question)], side_tokens)
        for question in texts.questions[: peer.setup.parallel]
    ]
    # Left alone, a small model answers every turn with its last call, which is too easy to draft.
    no_call = {ruler.first_token(opening): -100.0 for opening in ('{"name"', "{")}
    steps: list[tuple[str, list[Ask]]] = []
    for number, turn in enumerate(texts.turns[:turns]):
        if number == turns // 2:
            steps.append((SIDE, aside))
        reply, schema = _scripted(turn, texts)
        asked = [*history, message("user", turn.user)]
        phase = {0: FIRST, 2 * turns // 3: RESTART}.get(number, LATER)
        bias = {} if schema else no_call
        steps.append((phase, [Ask(asked, ruler.count(reply), schema=schema, logit_bias=bias)]))
        history = [*asked, message("assistant", reply)]

    seconds: dict[str, float] = defaultdict(float)
    answers: dict[str, list[Answer]] = defaultdict(list)
    for phase, asks in steps:
        start = perf_counter()
        if phase == RESTART:
            peer.restart()
        got, spent = peer.ask(asks), perf_counter() - start
        for name in ("total", phase):
            seconds[name] += spent
            answers[name] += got
    return {name: reading(seconds[name], "s", *answers[name]) for name in ("total", *PHASES)}
