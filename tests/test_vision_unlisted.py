"""An architecture that families.py does not list is probed, and gives stock mlx-vlm's answer.

The suite runs one of each kind. MLX_DRIVER_SWEEP=1 runs every recipe, on both paths.
"""

import os

import mlx.nn as nn
import pytest

from mlx_driver.backends.model.vision.isolation import OwnAttributes
from tests import tiny_vision, unlisted_vision
from tests.host import assistant, chat, user
from tests.tiny_vision import picture, showing

COUNT = 8
SEPARATE, JOINT, SEALED = "separate images", "cached images", None
WAYS = dict.fromkeys(unlisted_vision.RECIPES, SEPARATE)
WAYS |= dict.fromkeys(("llava_next", "granite_vision", "llava_bunny", "pixtral", "idefics2"), JOINT)
WAYS |= {"paligemma": SEALED, "mllama": SEALED}
CASES = [
    ("glm4v", ()),
    ("lfm2_vl", ("--stock-ops",)),
    ("llava_next", ("--stock-ops",)),
    ("llava_bunny", ()),
    ("mllama", ()),
    ("paligemma", ("--stock-ops",)),
]
if os.environ.get("MLX_DRIVER_SWEEP"):
    CASES = [(kind, flags) for kind in WAYS for flags in ((), ("--stock-ops",))]
ONE = [showing("Look", None, "What is it?")]


def ask(messages, images, **options):
    return chat(messages, {"images": images}, **{"logprobs": 0, "max_tokens": COUNT} | options)


def assert_stock(answer, model, messages, images):
    _, tokens, logprobs = tiny_vision.stock(model, messages, images, COUNT)
    assert answer.tokens == tokens
    assert [entry["logprob"] for entry in answer.logprobs] == pytest.approx(logprobs, abs=2e-3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folders = {}
    return lambda kind: (
        folders.get(kind)
        or folders.setdefault(kind, unlisted_vision.build(kind, tmp_path_factory.mktemp(kind)))
    )


@pytest.mark.parametrize(("kind", "flags"), CASES)
def test_replies_equal_stock_together_and_on_later_turns(built, driver, tmp_path, kind, flags):
    host, way = driver(model := built(kind), *flags), WAYS[kind]
    wide, other, tall = (picture(tmp_path, *x) for x in ((1,), (2,), (3, (24, 64))))
    asked = [(ONE, [wide]), (ONE, [other]), ([user("No picture here")], [])]
    asked.append(([showing("One", None, "two", None)], [tall, wide]))
    for answer, each in zip(host.together([ask(*x) for x in asked]), asked, strict=True):
        assert_stock(answer, model, *each)
    passed = {SEPARATE, JOINT} & set(host.stats()["engine"]["shortcuts"])
    assert passed == {way} - {SEALED}

    first = host.ask(**ask(ONE, [wide]))
    later = [*ONE, assistant(first.text), user("Sure?")]
    answer = host.ask(**ask(later, [wide]))
    assert_stock(answer, model, later, [wide])
    assert answer.cached_tokens >= first.prompt_tokens if way else answer.cached_tokens == 0

    more = [*later, assistant("Yes"), showing("And", None)], [wide, other]
    answer = host.ask(**ask(*more))
    assert_stock(answer, model, *more)
    assert (answer.cached_tokens > first.prompt_tokens) == (way == SEPARATE)
    host.close()


def test_a_sealed_prompt_takes_schemas_and_cancels_and_keeps_text_as_text(built, driver, tmp_path):
    host = driver(model := built("mllama"))
    fields = {"images": [picture(tmp_path, 1)]}
    pattern = {"type": "regex", "pattern": "It is [0-9]{3} or [a-c]{2}"}
    text = host.chat(ONE, fields, response_format=pattern, max_tokens=40).text
    assert (text[:6], text[6:9].isdigit(), text[9:13], len(text)) == ("It is ", True, " or ", 15)
    assert host.chat([showing(None, "<|image|>")], fields).finish_reason == "length"
    assert host.chat(ONE, fields, n=2).code == "unsupported"

    running = host.send(**chat(ONE, {"images": [picture(tmp_path, 2)]}, max_tokens=3000))
    host.until(running, "text")
    assert_stock(host.ask(**ask(ONE, fields["images"])), model, ONE, fields["images"])
    host.cancel(running)
    assert host.answer(running).finish_reason == "cancelled"


@pytest.mark.parametrize("kind", ["mllama", "paligemma"])
def test_no_prefix_is_reused_where_text_attends_to_later_text(built, driver, tmp_path, kind):
    host = driver(model := built(kind), "--cache-dir", tmp_path)
    for ending in ("one", "another", "another"):
        messages = [user("The same long opening of a prompt. " * 8 + ending)]
        answer = host.ask(**ask(messages, []))
        assert_stock(answer, model, messages, [])
        assert answer.cached_tokens == 0
    assert "cached text" in host.stats()["engine"]["failed"]
    assert host.chat(messages, n=2, temperature=1, max_tokens=4).finish_reason == "length"
    assert host.ask(method="cache_prefill", messages=messages).code == "unsupported"


def test_what_a_request_leaves_on_a_model_is_seen_by_that_request_alone():
    model = nn.Sequential(nn.Linear(2, 2))
    layer, own = model.layers[0], OwnAttributes()
    shared, swapped = layer.weight, layer.weight * 2
    with own.applied(model.modules()):
        layer.weight, model.image = swapped, "mine"
    assert (layer.weight is shared, hasattr(model, "image")) == (True, False)
    with own.applied([]):
        assert (layer.weight is swapped, model.image) == (True, "mine")
    assert (layer.weight is shared, hasattr(model, "image")) == (True, False)
