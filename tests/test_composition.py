"""Any mix of features gives the reply of the same request run alone without speculation."""

import itertools
import json
import random

import mlx.core as mx
import pytest

from tests import tiny_models
from tests.conftest import PATHS, SMOL, TEXT_KINDS
from tests.host import Host, generate

FEATURES = ("batched", "cached", "lookup", "drafter", "schema", "seed", "stop", "cancel")
# Each feature alone, and all of them but each one: every pair meets in all four ways.
MIXES = [{feature} for feature in FEATURES] + [set(FEATURES) - {feature} for feature in FEATURES]
MIXES.append(set(FEATURES))
SCHEMA = {
    "type": "object",
    "properties": {
        "first_field": {"type": "string", "minLength": 12, "maxLength": 20},
        "second_field": {"type": "string", "minLength": 12, "maxLength": 20},
    },
    "required": ["first_field", "second_field"],
    "additionalProperties": False,
}
prompts = (f"{n} " + "".join(random.Random(n).choices("abcdef ", k=50)) for n in itertools.count())


def changed(request, **options):
    return request | {"options": request["options"] | options}


@pytest.fixture(scope="module")
def near_twin(tiny, tmp_path_factory):
    """A drafter that agrees with the model often, but not always."""
    folders = {}
    for kind in TEXT_KINDS:
        folders[kind] = tiny_models.build(kind, tmp_path_factory.mktemp("twin"))
        weights = mx.load(str(tiny(kind) / "model.safetensors"))
        weights["lm_head.weight"] *= 1 + 0.2 * mx.random.normal(
            weights["lm_head.weight"].shape, key=mx.random.key(0)
        )
        mx.save_safetensors(str(folders[kind] / "model.safetensors"), weights)
    return folders


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "+".join(f for f in FEATURES if f in mix))
@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_features_compose(driver, tiny, near_twin, kind, path, mix):
    plain = driver(tiny(kind), "--cache-memory", "0")
    drafter = ("--drafter", near_twin[kind], "--draft-block-size", 3) if "drafter" in mix else ()
    host = driver(tiny(kind), *path, *drafter)
    request = generate(next(prompts), max_tokens=48, speculate=bool(mix & {"lookup", "drafter"}))
    if "schema" in mix:
        request = changed(request, response_format={"type": "json_schema", "schema": SCHEMA})
    if "seed" in mix:
        request = changed(request, temperature=0.9, top_k=20, seed=7)
    if "stop" in mix:
        request = changed(request, stop=plain.ask(**changed(request, speculate=False)).text[36:40])
    expected = plain.ask(**changed(request, speculate=False))

    if "cached" in mix:
        host.generate(request["prompt"], max_tokens=1)
    if "lookup" in mix:  # An earlier reply that goes the same way for a while, then another.
        half = "".join(expected.text[:28]) + "~" * 10
        host.generate(request["prompt"], max_tokens=60, response_format=literal(half))
    others = []
    if "batched" in mix:
        others += [
            generate(next(prompts)[:n], max_tokens=n, temperature=1, seed=n) for n in (9, 30)
        ]
    if "cancel" in mix:
        doomed = host.send(**changed(request, max_tokens=3000, stop=None, response_format=None))
        host.until(doomed, "text")
    ids = [host.send(**each) for each in (*others, request)]
    if "cancel" in mix:
        host.cancel(doomed)
        assert host.answer(doomed).finish_reason == "cancelled"
    *beside, answer = [host.answer(request_id) for request_id in ids]

    assert (answer.text, answer.finish_reason) == (expected.text, expected.finish_reason)
    assert answer.generation_tokens == expected.generation_tokens
    assert [each.text for each in beside] == [plain.ask(**each).text for each in others]
    assert answer.cached_tokens > 0 or "cached" not in mix
    assert answer.accepted_tokens > 0 or "drafter" not in mix


def literal(text):
    return {"type": "lark", "grammar": f"start: {json.dumps(text)}"}


@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
@pytest.mark.parametrize("ending", ["max_tokens", "stop", "eos"])
def test_an_ending_inside_an_accepted_draft_leaves_a_true_cache(driver, tiny, kind, ending, path):
    plain = driver(tiny(kind), "--cache-memory", "0")
    host = driver(tiny(kind), *path, "--drafter", tiny(kind), "--draft-block-size", 8)
    prompt = next(prompts)
    full = plain.generate(prompt, max_tokens=40, speculate=False).text
    options = (
        {"max_tokens": 22} if ending == "max_tokens" else {"max_tokens": 40, "stop": full[19:23]}
    )
    if ending == "eos":
        biased = (
            {
                "max_tokens": 40,
                "logit_bias": {tiny_models.EOS_ID: bias},
                "temperature": 1,
                "seed": n,
            }
            for n in range(20)
            for bias in range(6, 16, 2)
        )
        options = next(x for x in biased if 12 < plain.generate(prompt, **x).generation_tokens < 40)
    answer = host.generate(prompt, **options)
    expected = plain.generate(prompt, speculate=False, **options)
    assert (answer.text, answer.finish_reason) == (expected.text, expected.finish_reason)
    assert answer.decode_steps < answer.generation_tokens / 3
    assert "accepted" in host.stderr
    for follow_up in (prompt + answer.text + "!?", prompt + full):
        assert host.generate(follow_up).text == plain.generate(follow_up).text


@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_an_earlier_reply_is_drafted_from(tiny, kind, path):
    with Host(tiny(kind), *path) as host:
        first, second = (host.generate("say it again, and again", max_tokens=100) for _ in range(2))
    assert second.text == first.text
    assert second.accepted_tokens > 50 > second.decode_steps


def test_a_word_from_the_prompt_is_drafted_although_quoting_it_changes_its_tokens():
    schema = {"properties": {"town": {"type": "string"}}, "required": ["town"], "type": "object"}
    options = {"response_format": {"type": "json_schema", "schema": schema}, "max_tokens": 30}
    with Host(SMOL) as host:
        answer = host.chat("Name the town in JSON: I live in Sacramento.", **options)
    assert json.loads(answer.text) == {"town": "Sacramento"}
    assert any("cramento" in event["text"] for event in answer.of_type("text"))


def test_a_drafter_with_another_vocabulary_is_refused(tiny):
    host = Host(tiny("llama"), "--drafter", "openai-community/gpt2")
    assert (host.close(), "another vocabulary" in host.stderr) == (1, True)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_step_that_was_queued_gives_way_to_text_that_a_grammar_forces(driver, tiny, kind):
    pattern = {"type": "regex", "pattern": "([a-z]{6}, and then ){3}[0-9]"}
    request = generate("queued", max_tokens=80, response_format=pattern, speculate=False)
    portable = driver(tiny(kind), "--stock-ops")
    assert portable.ask(**request).text == driver(tiny(kind)).ask(**request).text
    assert "queued steps" in portable.stats()["engine"]["shortcuts"]
