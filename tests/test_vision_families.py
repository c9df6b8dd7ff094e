"""Every listed architecture gives stock mlx-vlm's answer."""

import pytest

from mlx_driver.backends.model.vision.families import _FAMILIES
from tests import tiny_vision
from tests.host import Host, assistant, chat, user
from tests.tiny_vision import picture, showing

COUNT = 10
PORTABLE = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_bidirectional")


def ask(messages, images, **options):
    return chat(messages, {"images": images}, **{"logprobs": 0, "max_tokens": COUNT} | options)


def assert_stock(answer, model, messages, images):
    ids, tokens, logprobs = tiny_vision.stock(model, messages, images, COUNT)
    assert (answer.prompt_tokens, answer.tokens) == (len(ids), tokens)
    assert [entry["logprob"] for entry in answer.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, ()) for kind in (*_FAMILIES, "gemma4_bidirectional")),
        *((kind, ("--stock-ops",)) for kind in PORTABLE),
    ],
)
def test_batched_and_warm_replies_equal_stock(tmp_path, kind, flags):
    model = tiny_vision.build(kind, tmp_path / "model")
    wide, tall, third = (picture(tmp_path, *x) for x in ((1,), (2, (24, 64)), (3, (32, 32))))
    first = [showing("Compare", None, "with", None, "please")]
    asked = [
        (first, [wide, tall]),
        (first, [tall, wide]),
        ([showing(None, "And this?")], [third]),
        ([user("No picture here, only some words.")], []),
    ]
    with Host(model, *flags) as host:
        answers = host.together([ask(*each, speculate=False) for each in asked])
        for answer, each in zip(answers, asked, strict=True):
            assert_stock(answer, model, *each)

        again = host.ask(**ask(*asked[0]))
        assert again.cached_tokens == again.prompt_tokens - 1
        assert_stock(again, model, *asked[0])

        later = [*first, assistant(again.text), showing("Now", None)], [wide, tall, third]
        answer = host.ask(**ask(*later))
        assert answer.cached_tokens >= again.prompt_tokens
        assert_stock(answer, model, *later)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_cache_cut_inside_an_image_gives_the_cold_answer_after_a_restart(tmp_path, kind):
    model = tiny_vision.build(kind, tmp_path / "model")
    messages, images = [showing("Look", None, "What is it?")], [picture(tmp_path, 1)]
    cache = {"cache_path": str(tmp_path / "cache"), "images": images}
    with Host(model) as host:
        saved = host.ask("cache_prefill", messages=messages, **cache).result["token_count"]
        counted = host.ask("tokenize", messages=messages, images=images).result["token_ids"]
    ids = tiny_vision.stock(model, messages, images, 1)[0]
    assert counted == ids[:saved]

    soft = [at for at, token in enumerate(ids) if token == tiny_vision.SOFT]
    with Host(model, "--cache-memory", "0") as host:
        for cut in (soft[0], soft[0] + 5, soft[-1], soft[-1] + 1, saved):
            fields = cache | {"cache_trim_tokens": cut}
            answer = host.chat(messages, fields, logprobs=0, max_tokens=COUNT)
            assert answer.cached_tokens == cut
            assert_stock(answer, model, messages, images)

        other = [picture(tmp_path, 2)]
        answer = host.chat(messages, cache | {"images": other}, logprobs=0, max_tokens=COUNT)
        assert 0 < answer.cached_tokens <= soft[0]
        assert_stock(answer, model, messages, other)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_an_image_longer_than_a_chunk_equals_stock_beside_a_stream(tmp_path, kind):
    model = tiny_vision.build(kind, tmp_path / "model")
    messages, images = [showing("x" * 50, None, "Well?")], [picture(tmp_path, 1, (96, 96))]
    with Host(model) as host:
        stream = host.send(**chat("Go on", max_tokens=4000, speculate=False))
        host.until(stream, "text")
        answer = host.ask(**ask(messages, images))
        host.cancel(stream)
        assert host.answer(stream).finish_reason == "cancelled"
    assert len(answer.of_type("progress")) > 2
    assert_stock(answer, model, messages, images)


def test_gemma4_resumes_before_an_image_whose_mask_reaches_past_the_window(tmp_path):
    model = tiny_vision.build("gemma4_bidirectional", tmp_path / "model")
    messages, images = [showing("Look", None, "What is it?")], [picture(tmp_path, 1)]
    cache = {"cache_path": str(tmp_path / "cache"), "images": images}
    ids = tiny_vision.stock(model, messages, images, 1)[0]
    first = ids.index(tiny_vision.START)
    with Host(model, "--cache-memory", "0") as host:
        assert host.ask("cache_prefill", messages=messages, **cache).result
        fields = cache | {"cache_trim_tokens": first + 15}
        answer = host.chat(messages, fields, logprobs=0, max_tokens=COUNT)
    assert answer.cached_tokens <= first
    assert_stock(answer, model, messages, images)
