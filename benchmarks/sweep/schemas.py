"""`python -m benchmarks.sweep.schemas FOLDER`: how many of the JSON Schemas there are served.

A schema is served if it compiles, and a stand-in for a model that chooses tokens at random never
gets stuck in it. jsonschema then judges each finished answer against the schema as it was given.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from jsonschema.validators import validator_for
from referencing import Registry

from benchmarks.sweep.subject import Subject, parts_of
from mlx_driver.backends.grammar import Plan
from mlx_driver.utils.errors import DriverError

_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_LIMIT = 3000


def answer(subject: Subject, plan: Plan, seed: int) -> str | None:
    """An answer chosen at random, with a leaning towards what ends a value. None if it is long."""
    assert plan.constraint
    rng, constraint = np.random.default_rng(seed), plan.constraint.copy()
    closers = [*subject.encode('"]},'), *subject.eos_ids]
    tokens = constraint.start()
    while not constraint.complete:
        if len(tokens) > _LIMIT or (mask := constraint.allowed()) is None:
            return None
        weights = mask.astype(float)
        weights[closers] *= max(mask.sum() / 4, 1 + len(tokens) / 200)
        if (token := int(rng.choice(len(mask), p=weights / weights.sum()))) in subject.eos_ids:
            break
        tokens += [token, *constraint.advance(token)]
    return subject.decode(tokens)


def outcomes(subject: Subject, schema: Any, plan: Plan, seeds: int) -> list[str]:
    found = []
    for seed in range(seeds):
        if (text := answer(subject, plan, seed)) is None:
            found.append("too long")
            continue
        try:
            parts_of(plan, [text])
        except DriverError:
            found.append("invalid_output")
            continue
        # In floats, -507.9 is no multiple of 0.1. An empty registry fetches nothing.
        try:
            exact, value = (json.loads(t, parse_float=Decimal) for t in (json.dumps(schema), text))
            valid = validator_for(exact)(exact, registry=Registry()).is_valid(value)
            found.append("valid" if valid else "WRONG")
        except Exception:  # The library fails on many real schemas, in any way.
            found.append("not judged")
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep.schemas", description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.json, each a schema")
    parser.add_argument("--sample", type=int, default=300, help="how many of them to try")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument("--answers", type=int, default=3, help="random answers for each schema")
    arguments = parser.parse_args()
    if not (files := sorted(arguments.folder.rglob("*.json"))):
        parser.error(f"no schema found in {arguments.folder}")
    files = random.Random(arguments.seed).sample(files, min(arguments.sample, len(files)))

    subject, served, seconds = Subject(_TEMPLATE), 0, []
    answers: Counter[str] = Counter()
    for path in files:
        try:
            schema = json.loads(path.read_bytes())
            started = time.perf_counter()
            plan = subject.plan(response_format={"type": "json_schema", "schema": schema})
            seconds.append(time.perf_counter() - started)
            found = outcomes(subject, schema, plan, arguments.answers)
        except (DriverError, ValueError) as error:
            print(f"{path}: {error}", file=sys.stderr)
            continue
        if odd := {"WRONG", "invalid_output"} & set(found):
            print(f"{path}: {', '.join(odd)}", file=sys.stderr)
        served += 1
        answers.update(found)
    print(f"served {served} of {len(files)} ({served / len(files):.1%})")
    print("answers:", ", ".join(f"{count} {name}" for name, count in answers.most_common()))
    median, slow, slowest = 1000 * np.percentile(seconds or [0], [50, 99, 100])
    print(
        f"compiling: median {median:.1f} ms, 99th percentile {slow:.0f} ms, most {slowest:.0f} ms"
    )


if __name__ == "__main__":
    main()
