"""A checkpoint's own MTP head drafts by default, while that pays and there is room for it."""

import shutil

import pytest

from tests import tiny_drafters, tiny_models, tiny_vision
from tests.host import Host
from tests.test_vision import NO_EXTRA, prelude

# Only the odds decide then: a step takes a second, and each further token a tenth of that.
UNTIMED = """
from mlx_driver.backends.engine.copy_watch import CopyWatch
from mlx_driver.backends.engine.speculation import assistant, lookup, proposer, step_cost
step_cost.StepCost.record = lambda *_: None
lookup.Lookup.offer = lambda *_: proposer.Offer([])
CopyWatch.queued = lambda *_: print("queued", file=sys.stderr, flush=True)
"""
SAMPLED = {
    "temperature": 0.4,
    "seed": 2,
    "max_tokens": 200,
    "logit_bias": {str(tiny_models.EOS_ID): -100},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One target: without a head, with one that agrees with it, and with one that does not."""
    root = tmp_path_factory.mktemp("own")
    bare = tiny_drafters.damp(tiny_vision.build("qwen3_5", root / "bare"))
    heads = {
        "good": tiny_drafters.agreeing_mtp(root / "agreeing"),
        "bad": tiny_drafters.build("mtp", root / "random"),
        "broken": tiny_drafters.build("mtp", root / "narrow", intermediate_size=32),
    }
    return {"bare": bare} | {
        name: tiny_drafters.ship(head, shutil.copytree(bare, root / name))
        for name, head in heads.items()
    }


@pytest.mark.parametrize("flags", [("--stock-ops",), ("--text-only",)])
def test_a_head_that_agrees_drafts_without_being_asked(models, flags):
    with Host(models["good"], *flags, launch=prelude(UNTIMED)) as host:
        plain = host.chat("Hello", speculate=False, **SAMPLED)
        for _ in range(2):
            answer = host.chat("Hello", **SAMPLED)
            assert (answer.text, answer.cached_tokens > 0) == (plain.text, True)
            assert answer.decode_steps < 100
        assert "own MTP head" in host.stats()["engine"]["shortcuts"]


def test_a_head_that_does_not_is_seldom_tried_and_steps_are_queued_ahead(models):
    with Host(models["bad"], "--stock-ops", launch=prelude(UNTIMED)) as host:
        host.chat("Learn", max_tokens=200)
        before = host.stderr.count("queued")
        answer = host.chat("Hello", max_tokens=200)
        assert answer.draft_tokens < 20
        assert host.stderr.count("queued") - before > 170
        assert answer.text == host.chat("Hello", speculate=False, max_tokens=200).text


def test_the_head_makes_way_for_a_request_that_needs_its_memory_and_comes_back(models):
    prompt = [40 + at * at % 80 for at in range(2200)]
    flags = "--memory", "3M"
    with Host(models["bare"], *flags) as host:
        expected = host.generate(prompt, max_tokens=1800, speculate=False)
    assert 0 < expected.generation_tokens < 1800, "memory must be what ends this reply"
    with Host(models["good"], *flags, launch=prelude(UNTIMED)) as host:
        assert host.chat("Before", max_tokens=30).accepted_tokens > 10
        assert host.generate(prompt, max_tokens=1800).text == expected.text
        assert host.chat("After", max_tokens=30).accepted_tokens > 10


@pytest.mark.parametrize(
    ("name", "flags", "launch"), [("broken", (), prelude("")), ("good", ("--text-only",), NO_EXTRA)]
)
def test_a_head_that_cannot_be_loaded_is_done_without(models, name, flags, launch):
    with Host(models[name], *flags, launch=launch) as host:
        assert host.chat("Hello").finish_reason == "length"
        assert "own MTP head" not in host.stats()["engine"]["shortcuts"]
