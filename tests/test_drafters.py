"""mlx-vlm's drafters change how a reply is computed, and never the reply."""

import functools
import json
import re

import pytest

from tests import tiny_drafters, tiny_vision
from tests.conftest import PATHS
from tests.host import Host, assistant, chat, generate, user
from tests.test_vision import prelude
from tests.tiny_drafters import BLOCK
from tests.tiny_vision import picture, showing

PROMPT = list(b"The quick brown fox jumps over the lazy dog, and then")
COUNT = 1 + 6 * BLOCK
PORTABLE = ("--stock-ops",)
NOTING = """
from mlx_driver.backends.engine.speculation.assistant import Assistant
inner = Assistant.propose
def propose(self, asks):
    drafts = inner(self, asks)
    ops = self._drafter.ops
    print("replayed", getattr(ops, "_replayer", None) and ops._replayer._possible, file=sys.stderr)
    print("drafts", list(drafts.values()), file=sys.stderr, flush=True)
    return drafts
Assistant.propose = propose
"""
# As with a GPU's kernels, a lone sequence's steps are then compiled.
NO_SLICES = """
from mlx_driver.backends.device import attention, portable
portable.PortablePlanner.reads_slices = False
attention._alone = lambda row, tokens, _: attention.Gather([row], [tokens], (1, len(tokens), 256))
"""
# As on a GPU. A replayed step records no states, and feeds the tokens that it kept again.
NO_REPLAY = """
if sys.platform == "linux":
    from mlx_driver.backends.device.cpu.ops import CpuOps
    CpuOps.replays = False
"""
OWN_CACHES = """
from mlx_driver.backends.model.drafters import probe
probe._PLAIN_CACHES = ()
"""


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    @functools.cache
    def build(kind):
        if kind == "llama":
            return tiny("llama", layers=3, vocab=tiny_vision.VIDEO + 1)
        return tiny_vision.build(kind, tmp_path_factory.mktemp(kind))

    return build


@pytest.fixture(scope="module")
def damped(tmp_path_factory):
    """A Qwen3.5, and an MTP drafter that is right for most tokens of any text."""
    model = tiny_drafters.damp(tiny_vision.build("qwen3_5", tmp_path_factory.mktemp("damped")))
    return model, tiny_drafters.agreeing_mtp(tmp_path_factory.mktemp("mtp"))


@pytest.fixture(params=[(), PORTABLE], ids=["fastest", "portable"])
def host(driver, damped, request):
    return driver(damped[0], "--drafter", damped[1], "--draft-block-size", "4", *request.param)


def noted(host, since=0):
    return [json.loads(each) for each in re.findall(r"^drafts (.*)", host.stderr[since:], re.M)]


@pytest.mark.parametrize(
    ("kind", "family", "flags", "code"),
    [
        ("eagle3", "llama", (), ""),
        ("eagle3", "qwen3_5", PORTABLE, OWN_CACHES),
        ("dflash", "qwen3_5", (), ""),
        ("dflash", "llama", PORTABLE, ""),
        ("assistant", "gemma4", (), ""),
        ("assistant", "gemma4", PORTABLE, NO_SLICES),
        ("mtp", "qwen3_5", (), ""),
        ("dspark", "qwen3_5", (), OWN_CACHES),
        ("dflash2", "qwen3_5", PORTABLE, ""),
    ],
    ids=lambda x: x if isinstance(x, str) and "\n" not in x else "x" * bool(x),
)
def test_drafts_equal_stocks_cold_warm_and_in_company(target, tmp_path, kind, family, flags, code):
    model, drafter = target(family), tiny_drafters.build(kind, tmp_path)
    if fitted := kind in ("eagle3", "dflash", "assistant"):
        tiny_drafters.fit(model, drafter, PROMPT, COUNT)
    tokens, drafts = tiny_drafters.stock(model, drafter, PROMPT, COUNT)
    options = {"max_tokens": COUNT, "logprobs": 0}
    flags = "--drafter", drafter, "--draft-block-size", str(BLOCK), *flags
    with Host(model, *flags, launch=prelude(NOTING + code)) as host:
        for turn in range(3):
            since, answer = len(host.stderr), host.generate(PROMPT, **options)
            assert (answer.tokens, answer.cached_tokens) == (tokens, (len(PROMPT) - 1) * (turn > 0))
            assert [own for (own,) in noted(host, since)][:6] == drafts[:6]
            assert not fitted or (answer.accepted_tokens, answer.decode_steps) == (12, 6)
        assert f"accepted {answer.accepted_tokens} of {answer.draft_tokens} " in host.stderr

        others = [generate([*PROMPT[:cut], 65], max_tokens=30) for cut in (5, 30)]
        answer, *beside = host.together([generate(PROMPT, **options), *others])
        assert answer.tokens == tokens
        assert not fitted or answer.accepted_tokens == 12
        for each, request in zip(beside, others, strict=True):
            request["options"]["speculate"] = False
            assert (each.text, each.draft_tokens > 0) == (host.ask(**request).text, True)
        if family == "llama" and host.stats()["engine"]["attention"] == "cpu kernels":
            assert "replayed True" in host.stderr
        failed = host.stats()["engine"]["failed"]
    assert ("drafter's KV blocks" in failed) == (code == OWN_CACHES)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.2, "seed": 7, "top_k": 90},
        {"temperature": 0.8, "seed": 8, "presence_penalty": 1.5, "repetition_penalty": 1.3},
        {"logit_bias": {"65": 2, "66": -5}, "frequency_penalty": 0.5},
        {"response_format": {"type": "regex", "pattern": "[^A-F]{70}"}},
    ],
    ids=["greedy", "seed", "penalties", "bias", "pattern"],
)
def test_options_give_the_undrafted_reply_and_most_drafts_are_kept(host, options):
    options = {"max_tokens": 60, "logprobs": 0} | options
    answer, plain = (host.chat("Go", speculate=each, **options) for each in (True, False))
    assert (answer.tokens, plain.draft_tokens) == (plain.tokens, 0)
    assert answer.decode_steps < 30


def test_tools_schemas_samples_and_images_are_drafted_for(host, damped, tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": "string", "minLength": 40}}}
    schema |= {"required": ["a"]}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    messages, images = [showing("See", None, "and", None)], [picture(tmp_path, n) for n in (1, 2)]
    for text, fields, options in (
        ("JSON", {}, {"response_format": {"type": "json_schema", "schema": schema}}),
        ("Call", {"tools": tools}, {"tool_choice": "required"}),
        ("Several", {}, {"n": 3, "temperature": 1, "seed": 3}),
        (messages, {"images": images}, {}),
    ):
        answer, plain = (
            host.chat(text, fields, speculate=each, max_tokens=90, logprobs=0, **options)
            for each in (True, False)
        )
        assert (answer.tokens, answer.accepted_tokens > 15) == (plain.tokens, True)
    assert answer.tokens == tiny_vision.stock(damped[0], messages, images, 90)[1]


@PATHS
def test_a_partly_rejected_draft_costs_a_hybrid_no_second_pass(damped, path):
    flags = "--drafter", damped[1], "--draft-block-size", "4", *path
    prompts = [[70 + index] * 5 for index in range(3)]
    options = {"max_tokens": 80, "temperature": 1.5, "seed": 1}
    with Host(damped[0], *flags, launch=prelude(NO_REPLAY)) as host:
        before = host.stats()["computed_tokens"]
        answers = host.together([generate(each, **options) for each in prompts])
        stats = host.stats()
        plain = [host.generate(each, speculate=False, **options).text for each in prompts]
    assert all(0 < each.accepted_tokens < each.draft_tokens - 3 for each in answers)
    fed = sum(5 + each.decode_steps + each.draft_tokens for each in answers)
    assert stats["computed_tokens"] - before == fed
    assert "recorded states" in stats["engine"]["shortcuts"]
    assert [each.text for each in answers] == plain


def test_stop_strings_and_cancels_work_while_drafting(host):
    whole = host.chat("Stop", max_tokens=40, speculate=False).text
    stopped = host.chat("Stop", stop=whole[8:11])
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(whole[8:11])], "stop")
    long = host.send(**chat("Stop", max_tokens=4000))
    host.until(long, "text")
    host.cancel(long)
    assert host.answer(long).finish_reason == "cancelled"
    assert host.chat("Stop", max_tokens=40).text == whole


def test_a_prompt_from_a_file_made_without_the_drafter_is_drafted_for(host, damped, tmp_path):
    messages, fields = [user("Long ago " * 20)], {"cache_path": str(tmp_path / "cache")}
    with Host(damped[0]) as plain:
        saved = plain.ask("cache_prefill", messages=messages, **fields).result["token_count"]
    first = host.chat(messages, fields, max_tokens=40)
    later = [*messages, assistant(first.text), user("More")]
    answer = host.chat(later, max_tokens=40)
    assert (first.cached_tokens, answer.cached_tokens >= first.prompt_tokens) == (saved, True)
    assert (first.decode_steps < 20, answer.decode_steps < 20) == (True, True)
    assert answer.text == host.chat(later, max_tokens=40, speculate=False).text


@pytest.mark.parametrize(
    ("sizes", "flags", "words"),
    [({"hidden_size": 32}, (), "does not fit"), ({}, ("--text-only",), "--backend vlm")],
)
def test_a_drafter_that_cannot_serve_is_refused_at_load(target, tmp_path, sizes, flags, words):
    drafter = tiny_drafters.build("dflash", tmp_path, **sizes)
    with Host(target("qwen3_5"), "--drafter", drafter, *flags) as host:
        assert words in host.ask("ready").error
