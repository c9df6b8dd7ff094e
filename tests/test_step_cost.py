"""Draft widths on simulated devices, whose true costs are known."""

import numpy as np
import pytest

from mlx_driver.backends.engine.speculation.drafts import best_length
from mlx_driver.backends.engine.speculation.step_cost import StepCost

# The time of a step with so many draft tokens, as a multiple of a plain step's.
DEVICES = {
    "waits on memory": lambda extra: max(1, 0.15 * (extra + 1)),
    "waits on arithmetic": lambda extra: 1 + extra,
    "overlaps plain steps": lambda extra: 1 + 0.6 * (extra > 0) + 0.02 * extra,
}


def rate(device, chance, width):
    return sum(chance**count for count in range(width + 1)) / device(width)


def simulate(cost, device, rng, steps):
    """The share of the best possible speed at each step. The machine is noisy, and stalls."""
    for step in range(steps):
        chance = rng.choice([0, 0.05, 0.3, 0.6, 0.9])  # At 0, the text has no match.
        width, _ = best_length([chance] * 24, 1, cost.shares(0, 24))
        batch, stall = step // 25, 30 if step == 0 or rng.random() < 0.03 else 1
        seconds = 0.01 * (1 + batch % 3) * device(width) * rng.lognormal(0, 0.08) * stall
        cost.record(batch, width, seconds)
        yield rate(device, chance, width) / max(rate(device, chance, n) for n in range(25))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", DEVICES)
def test_widths_come_near_the_best(name, seed):
    shares = list(simulate(StepCost(), DEVICES[name], np.random.default_rng(seed), 300))
    assert np.mean(shares[100:]) > 0.95


def test_drafting_resumes_after_a_time_when_it_did_not_pay():
    cost, rng = StepCost(), np.random.default_rng(0)
    list(simulate(cost, DEVICES["waits on arithmetic"], rng, 300))
    assert np.mean(list(simulate(cost, DEVICES["waits on memory"], rng, 1000))[700:]) > 0.95
