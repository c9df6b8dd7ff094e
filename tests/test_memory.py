"""With little memory, a conversation is held once, nothing starves, and a failure is survived."""

import json
import random
import shutil
import sys
import time

import mlx.core as mx
import pytest

from mlx_driver.backends.device.memory import is_device_failure, is_out_of_memory
from tests.conftest import PATHS
from tests.host import Host, assistant, chat, generate, system, user

TOKEN_BYTES = {"llama": 512, "sliding": 256, "hybrid": 256}  # Of layers without a window.
KINDS = pytest.mark.parametrize("kind", TOKEN_BYTES)


def prompt(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


def launcher(code):
    script = f"{code}\nfrom mlx_driver.cli import main\nmain()"
    return lambda *arguments: [sys.executable, "-c", script, *map(str, arguments)]


def with_room_for(tokens, model, kind, *flags):
    weights = (model / "model.safetensors").stat().st_size
    recurrent = 10 * 20_000 * (kind == "hybrid")
    return Host(model, "--memory", weights + tokens * TOKEN_BYTES[kind] + recurrent, *flags)


@pytest.mark.parametrize(
    ("kind", "path"), [*((kind, ()) for kind in TOKEN_BYTES), ("llama", ("--stock-ops",))]
)
def test_a_conversation_that_fills_most_of_the_memory_is_reused_and_branched(
    driver, tiny, kind, path
):
    model, text = tiny(kind, layers=2), prompt(0, 2700)
    with with_room_for(4400, model, kind, *path) as host:
        turns = [host.generate(text[:length], max_tokens=1) for length in (2500, 2600)]
        host.generate(prompt(1, 100))  # A side request.
        turns.append(host.generate(text, max_tokens=1))
        assert [turn.cached_tokens for turn in turns] == [0, 2500, 2600]
        requests = [
            generate(text[:2499] + prompt(i, 9), max_tokens=24, speculate=False) for i in range(6)
        ]
        before = host.stats()["steps"]
        answers = host.together(requests)
        assert host.stats()["steps"] - before < 2 * 24
    assert [each.text for each in answers] == [a.text for a in driver(model).together(requests)]


def test_branches_hold_their_prefix_once(driver, tiny):
    host, shared = driver(tiny("llama", layers=2)), prompt(3, 2000)
    running = [host.send(**generate(shared + prompt(i, 5), max_tokens=2000)) for i in range(8)]
    for each in running:
        host.until(each, "text")
    stats = host.stats()
    for each in running:
        host.cancel(each)
    generated = sum(host.answer(each).generation_tokens for each in running)
    assert stats["queue"]["running"] == 8
    assert stats["memory"]["active"] <= (2000 + generated + 8 * 96) * TOKEN_BYTES["llama"]


def test_prefill_chunks_shrink_to_fit_their_temporary_arrays(driver, tiny):
    model, request = tiny("llama", layers=2), generate(prompt(4, 1500), max_tokens=2)
    with with_room_for(12_000, model, "llama", "--stock-ops") as host:
        tight = host.ask(**request)
    roomy = driver(model, "--stock-ops").ask(**request)
    assert tight.text == roomy.text
    assert len(tight.of_type("progress")) > 4 * len(roomy.of_type("progress"))


def test_a_long_prompt_is_not_starved_by_short_ones_that_keep_coming(driver, tiny):
    host, seeds = driver(tiny("llama", layers=2)), iter(range(100, 10_000))
    short = [host.send(**generate(prompt(next(seeds), 500), max_tokens=1)) for _ in range(8)]
    long, served = host.send(**generate(prompt(99, 4000), max_tokens=1)), 0
    while (event := json.loads(host.frame()))["id"] != long or event["type"] != "done":
        if event["type"] == "done":
            short.remove(event["id"])
            short.append(host.send(**generate(prompt(next(seeds), 500), max_tokens=1)))
            served += 1
            assert served < 4 * 8
    assert all(host.answer(each).type == "done" for each in short)


MESSAGES = [
    "[METAL] Command buffer execution failed: Insufficient Memory"
    " (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).",
    "[metal::malloc] Resource limit (499000) exceeded.",
    "[metal::malloc] Attempting to allocate 9 bytes which is greater than the maximum",
    "[malloc] Unable to allocate 1024 bytes.",
    "cudaMallocAsync(&data, size, stream) failed: out of memory",
]


def test_each_device_has_its_own_words_for_running_out():
    assert all(is_out_of_memory(RuntimeError(message)) for message in MESSAGES)
    lost = RuntimeError("[METAL] Command buffer execution failed: Caused GPU Timeout Error.")
    assert (is_out_of_memory(lost), is_device_failure(lost)) == (False, True)
    assert not is_device_failure(ValueError("cannot read 'out of memory.png'"))


# A pass with token 7 fails for as long as the cache holds anything, and one with token 8 always.
SHORT_OF_MEMORY = f"""
from mlx_driver.backends.model.runner import Runner

run = Runner.run

def failing(self, segments, *rest):
    logits, fed = run(self, segments, *rest), [token for each in segments for token in each.tokens]
    if 8 in fed or (7 in fed and self.pool.live_bytes > self.pool.running_bytes):
        raise RuntimeError({MESSAGES[0]!r})
    return logits

Runner.run = failing
"""


@PATHS
def test_running_out_frees_the_cache_and_retries_even_a_lone_request(driver, tiny, path):
    model, risky = tiny("llama", layers=2), generate([65, 7, 66])
    with Host(model, *path, launch=launcher(SHORT_OF_MEMORY)) as host:
        first = host.generate(prompt(5, 100))
        assert host.ask(**risky).text == driver(model).ask(**risky).text
        assert "Insufficient Memory" in host.generate([65, 8, 66]).error
        assert host.generate(prompt(5, 100)).text == first.text


SLOW_FILES = """
import os, time
from mlx_driver.backends.prefix_cache import format

read = format.Reader.read

def slow(*arguments):
    while not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.01)
    return read(*arguments)

format.Reader.read = slow
"""


def test_other_requests_go_on_while_a_cache_file_is_read(tiny, tmp_path):
    talk, fields = [system("Be brief. " * 9)], {"cache_path": str(tmp_path / "cache")}
    options = {"launch": launcher(SLOW_FILES), "env": {"RELEASE": str(tmp_path / "go")}}
    with Host(tiny("llama", layers=2), "--cache-memory", "0", **options) as host:
        count = host.ask("cache_prefill", messages=talk, **fields).result["token_count"]
        waiting = host.send(**chat([*talk, user("Hi")], fields))
        assert host.generate("meanwhile").generation_tokens == 16
        (tmp_path / "go").touch()
        assert host.answer(waiting).cached_tokens == count


@KINDS
def test_a_prefill_without_a_path_warms_memory(driver, tiny, kind):
    host, talk = driver(tiny(kind, layers=2)), [system("Warm up while they type. " * 9)]
    result = host.ask("cache_prefill", messages=talk).result
    assert result.keys() == {"token_count", "cached_tokens"}
    assert host.chat([*talk, user("Hi")]).cached_tokens == result["token_count"]


# As thinking models' templates do, it writes more for a new reply than it keeps of an old one.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nAt once: {% endif %}"
)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_pause_computes_the_history_as_the_next_turn_will_render_it(tiny, tmp_path, kind):
    model = rewriting(tiny, kind, tmp_path)
    talk = [user("Tell me a long story.")]
    with Host(model) as host, Host(model, "--cache-memory", "0") as cold:
        talk += [assistant(host.chat(talk, max_tokens=200, speculate=False).text), user("More.")]
        before, deadline = host.stats()["computed_tokens"], time.monotonic() + 60
        while host.stats()["computed_tokens"] < before + 200:
            assert time.monotonic() < deadline
            time.sleep(0.3)
        answer = host.chat(talk)
        assert answer.text == cold.chat(talk).text
    assert answer.prompt_tokens - answer.cached_tokens < 40


@PATHS
def test_scores_that_are_not_finite_fail_their_own_request_only(tiny, driver, tmp_path, path):
    model = shutil.copytree(tiny("llama", layers=2), tmp_path / "model")
    weights = mx.load(str(model / "model.safetensors"))
    weights["model.embed_tokens.weight"][7] = float("nan")
    mx.eval(weights)
    mx.save_safetensors(str(model / "model.safetensors"), weights)
    kinds = [{}, {"temperature": 1, "top_p": 0.9, "top_k": 9}, {"num_beams": 3}, {"n": 2}]
    bad = [generate([65, 7, *prompt(i, 70)], **options) for i, options in enumerate(kinds)]
    good = [generate(prompt(i, 5 + 9 * i), max_tokens=40) for i in range(3)]
    expected = [answer.text for answer in driver(tiny("llama", layers=2)).together(good)]
    with Host(model, *path, "--cache-memory", "0") as host:
        for _ in range(2):  # The second round is given the blocks that the first left NaNs in.
            answers = host.together(good + bad)
            assert [answer.text for answer in answers[:3]] == expected
            assert all("not finite" in a.error and not a.of_type("text") for a in answers[3:])


# The device has room for 1,500 positions, whatever the driver reckons.
SMALLER_THAN_RECKONED = f"""
from mlx_driver.backends.model.runner import Runner

run = Runner.run

def failing(self, segments, *rest):
    if self.pool.running_bytes > 1500 * self.pool.token_bytes:
        raise RuntimeError({MESSAGES[0]!r})
    return run(self, segments, *rest)

Runner.run = failing
"""


def test_requests_that_fit_the_device_only_one_at_a_time_take_turns(driver, tiny):
    model = tiny("llama", layers=2)
    requests = [generate(prompt(i, 700), max_tokens=150, speculate=False) for i in range(2)]
    with Host(model, launch=launcher(SMALLER_THAN_RECKONED)) as host:
        texts = [answer.text for answer in host.together(requests)]
        assert host.stats()["computed_tokens"] < 4 * 2 * 850
        # These start again after each failure, and so get somewhere every time.
        samples = host.generate(prompt(3, 1300), n=4, temperature=1, max_tokens=200)
        assert "Insufficient Memory" in samples.error
    assert texts == [answer.text for answer in driver(model).together(requests)]


BAD_DRAFTS = """
from mlx_driver.backends.engine.speculation.drafts import Drafts

propose = Drafts.propose

def failing(self, plan):
    if any(task.keys[0] == 7 for task in plan):
        raise ValueError("no draft")
    propose(self, plan)

Drafts.propose = failing
"""


def test_a_failure_while_a_step_is_planned_fails_only_its_own_request(tiny):
    with Host(tiny("llama", layers=2), launch=launcher(BAD_DRAFTS)) as host:
        good = host.send(**generate("go on", max_tokens=4000, speculate=False))
        host.until(good, "text")
        assert "no draft" in host.generate([7, 65]).error
        host.cancel(good)
        assert host.answer(good).finish_reason == "cancelled"


def rewriting(tiny, kind, folder):
    model = shutil.copytree(tiny(kind, layers=2), folder / "model")
    (model / "chat_template.jinja").write_text(REWRITING)
    return model


def test_a_pause_does_not_bring_back_an_evicted_chat_at_the_cost_of_the_latest(tiny, tmp_path):
    talks = [[user(bytes(prompt(seed, 2500)).decode())] for seed in (1, 2)]
    with with_room_for(3500, rewriting(tiny, "llama", tmp_path), "llama") as host:
        reply = host.together([chat(talk, max_tokens=30) for talk in talks])[1].text
        computed = 0
        while computed < (computed := host.stats()["computed_tokens"]):
            time.sleep(0.7)
        assert host.chat([*talks[1], assistant(reply), user("More.")]).cached_tokens > 2500


SLOW_PAUSE = """
import sys, time
from mlx_driver.backends.engine.loop import Engine
from mlx_driver.backends.engine.job import Priority

commit = Engine._commit

def slow(self, step, task, rows):
    if task.job.priority is Priority.IDLE:
        print("idle step", file=sys.stderr, flush=True)
        while not self._inbox.closed:
            time.sleep(0.01)
    commit(self, step, task, rows)

Engine._commit = slow
"""


def test_work_for_a_pause_does_not_hold_up_the_exit(tiny, tmp_path):
    with Host(rewriting(tiny, "llama", tmp_path), launch=launcher(SLOW_PAUSE)) as host:
        host.chat("Tell me a long story.", max_tokens=900, speculate=False)
        while "idle step" not in host.stderr:
            time.sleep(0.05)
    assert host.stderr.count("idle step") == 1


OTHER_CODE = """
from mlx_driver.backends.model.runner import Runner
Runner.layout = "of another version"
"""


def test_another_versions_file_needs_no_more_memory_than_its_prompt(tiny, tmp_path):
    model, fields = tiny("sliding", layers=2), {"cache_path": str(tmp_path / "cache")}
    talk = [system(bytes(prompt(6, 2500)).decode())]
    with Host(model, launch=launcher(OTHER_CODE)) as host:
        count = host.ask("cache_prefill", messages=talk, **fields).result["token_count"]
    with with_room_for(3500, model, "sliding") as host:
        assert host.chat([*talk, user("Hi")], fields).cached_tokens == count


def test_asking_for_stats_does_not_keep_an_idle_driver_from_resting(tiny):
    code = "from mlx_driver.backends.engine import budget, loop\nloop.REST = 0.3\n"
    code += "budget.Budget.rest = lambda _: print('resting', flush=True)"
    with Host(tiny("llama", layers=2), launch=launcher(code)) as host:
        host.generate("a")
        for _ in range(20):
            host.stats()
            time.sleep(0.05)
        assert "resting" in host.stderr


# Whatever refers to the pool's arrays during a pass makes MLX copy them.
COPYING = """
import mlx.core as mx
from mlx_driver.backends.kv import pool
from mlx_driver.backends.model.runner import Runner

pool.LEAST_GROWTH, run = 4096, Runner.run

def holding(self, *arguments):
    self.held = [mx.array(x) for layer in self.pool.groups[0].storage.arrays for x in layer]
    return run(self, *arguments)

Runner.run = holding
"""


def test_steps_are_no_longer_queued_once_that_is_seen_to_copy_the_pool(driver, tiny):
    model, request = tiny("llama", layers=2), generate("a", max_tokens=30, speculate=False)
    with Host(model, "--stock-ops", launch=launcher(COPYING)) as host:
        assert host.ask(**request).text == driver(model).ask(**request).text
        assert host.stats()["engine"]["failed"] == ["queued steps"]
    assert host.stderr.count("not using queued steps") == 1
