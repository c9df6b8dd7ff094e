"""mlx-vlm's drafters change how a reply is computed, and never the reply."""

import pytest

from tests import tiny_vision
from tests.host import Host, chat, user
from tests.tiny_vision import picture, showing


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_vision.build("qwen3_5", tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def drafted(target, driver, tmp_path_factory):
    folders = {}

    def start(kind):
        if kind not in folders:
            folders[kind] = tiny_vision.build_drafter(kind, tmp_path_factory.mktemp(kind))
        return driver(target, "--drafter", folders[kind], "--draft-block-size", "3")

    return start


@pytest.mark.parametrize("kind", ["dflash", "mtp", "eagle3"])
def test_drafted_replies_equal_stock_without_a_drafter(drafted, target, tmp_path, kind):
    host = drafted(kind)
    for messages, images in (
        ([showing("See", None, "and", None)], [picture(tmp_path, 1), picture(tmp_path, 2)]),
        ([user("Only words")], []),
    ):
        answer = host.chat(messages, {"images": images}, max_tokens=24)
        assert list(answer.text.encode()) == tiny_vision.stock(target, messages, images, 24)[1]
        assert answer.decode_steps <= answer.draft_tokens <= 2 * answer.decode_steps
        assert answer.decode_steps + answer.accepted_tokens in (23, 24)
        assert f"accepted {answer.accepted_tokens} of {answer.draft_tokens} " in host.stderr


@pytest.mark.parametrize("kind", ["dflash", "mtp", "eagle3"])
def test_a_seed_gives_the_same_sample_with_and_without_the_drafter(drafted, kind):
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 60, "top_k": 90}
    plain = drafted(kind).chat("Sample", speculate=False, **options)
    answer = drafted(kind).chat("Sample", **options)
    assert (answer.text, plain.draft_tokens) == (plain.text, 0)
    if kind == "dflash":  # Its drafts share the target's random numbers.
        assert answer.accepted_tokens > 0


def test_options_that_the_drafter_cannot_honour_go_through_the_engine(drafted):
    host = drafted("dflash")
    assert host.chat(
        "Digits", response_format={"type": "regex", "pattern": "[0-9]{5}"}
    ).text.isdigit()
    assert host.chat("Bias", logit_bias={"65": 100}).text == "A" * 16
    assert len(host.chat("Scores", logprobs=0).tokens) == 16
    assert len(host.chat("Several", n=2, temperature=1).candidates) == 2
    penalised = {"repetition_penalty": 5, "max_tokens": 40}
    assert (
        host.chat("Again", **penalised).text
        == host.chat("Again", speculate=False, **penalised).text
    )


def test_stop_strings_cancels_and_other_requests_work_while_drafting(drafted, target, tmp_path):
    host = drafted("dflash")
    messages, images = [showing(None, "Go")], [picture(tmp_path, 1)]
    whole = bytes(tiny_vision.stock(target, messages, images, 40)[1]).decode()
    stopped = host.chat(messages, {"images": images}, stop=whole[8:11])
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(whole[8:11])], "stop")

    long = host.send(**chat(messages, {"images": images}, max_tokens=3000))
    beside = [showing("Another", None)], [picture(tmp_path, 2, (24, 64))]
    expected = tiny_vision.stock(target, *beside, 40)[1]
    assert (
        list(host.chat(beside[0], {"images": beside[1]}, max_tokens=40).text.encode()) == expected
    )
    host.cancel(long)
    answer = host.answer(long)
    assert (answer.finish_reason, answer.text[:40]) == ("cancelled", whole)

    reading = host.send(**chat("x" * 4000))
    host.until(reading, "progress")
    host.cancel(reading)
    assert host.answer(reading).generation_tokens == 0


@pytest.mark.parametrize(
    ("sizes", "flags", "words"),
    [({"hidden_size": 32}, (), "does not fit"), ({}, ("--text-only",), "--backend vlm")],
)
def test_a_drafter_that_cannot_serve_is_refused_at_load(target, tmp_path, sizes, flags, words):
    drafter = tiny_vision.build_drafter("dflash", tmp_path, **sizes)
    with Host(target, "--drafter", drafter, *flags) as host:
        assert words in host.ask("ready").error


def test_a_text_model_takes_such_a_drafter_too(tiny, tmp_path):
    model = tiny("llama", layers=2, vocab=tiny_vision.VIDEO + 1)
    with Host(model, "--drafter", tiny_vision.build_drafter("dflash", tmp_path)) as host:
        answer = host.chat("Hello")
        assert answer.draft_tokens >= answer.decode_steps > 0
        assert answer.text == host.chat("Hello", speculate=False).text
        assert host.plain("capabilities")["model_kind"] == "lm"
