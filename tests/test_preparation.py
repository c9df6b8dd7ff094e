"""Requests are prepared in order, a slow one is passed, and a cancelled one is not prepared."""

import json
import sys
import time

import pytest

from mlx_driver.stdio.preparations import PATIENCE, WORKERS
from tests.host import Host, generate, user

# Notes each prompt that is prepared. One that starts "wait NAME" goes on once that file exists.
GATED = """
import os, sys, time
from mlx_driver import cli
from mlx_driver.handlers import prompts

def encode(language, request, prompt, stock=prompts.encode):
    print("preparing", repr(prompt), file=sys.stderr, flush=True)
    while "wait " in prompt and not os.path.exists(prompt.partition("wait ")[2].split()[0]):
        time.sleep(0.005)
    return stock(language, request, prompt)

prompts.encode = encode
cli.main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def host(tiny, folder):
    def launch(*arguments):
        return [sys.executable, "-c", GATED, *map(str, arguments)]

    with Host(tiny("llama", layers=2), launch=launch, cwd=folder) as host:
        host.ask("ready")
        yield host


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_slow_tagged_request_holds_up_no_other(host, folder):
    slow = host.send(**generate("wait tagged"))
    assert host.generate("quick").finish_reason == "length"
    (folder / "tagged").touch()
    assert host.answer(slow).finish_reason == "length"


def test_a_plain_request_is_computed_behind_a_slow_one_and_answered_after_it(host, folder):
    before = host.stats()["computed_tokens"]
    host.write(generate("wait plain", max_tokens=3), generate("passes it", max_tokens=5))
    until(lambda: host.stats()["computed_tokens"] > before)
    (folder / "plain").touch()
    assert [host.stream()[1]["generation_tokens"] for _ in range(2)] == [3, 5]


def test_no_plain_request_passes_a_slow_cache_prefill(host, folder):
    fields = {"messages": [user("wait prefill " + "x" * 50)], "cache_path": str(folder / "a.cache")}
    reader = generate("reads the file", {"cache_path": fields["cache_path"]})
    host.write({"method": "cache_prefill", **fields}, reader)
    time.sleep(3 * PATIENCE)
    assert "reads the file" not in host.stderr
    (folder / "prefill").touch()
    assert json.loads(host.frame())["token_count"] > 50
    assert host.stream()[1]["cache_loaded"]


def test_quick_requests_are_prepared_in_order_of_arrival(host):
    prompts = [f"number {number:03}" for number in range(200)]
    host.together([generate(prompt, max_tokens=1) for prompt in prompts])
    assert [line[11:-1] for line in host.stderr.splitlines() if "number" in line] == prompts


def test_few_are_prepared_at_once_and_the_cancelled_end_at_once_unprepared(host, folder):
    before = host.stats()["computed_tokens"]
    slow = [host.send(**generate(f"wait many {number}")) for number in range(WORKERS + 2)]
    prefill = host.send("cache_prefill", messages=[user("wait many")])
    until(lambda: host.stderr.count("wait many") == WORKERS)
    time.sleep(3 * PATIENCE)
    for request in (*slow, prefill):
        host.cancel(request)
        assert host.answer(request).finish_reason == "cancelled"
    (folder / "many").touch()
    assert host.stats()["computed_tokens"] == before
    assert host.stderr.count("wait many") == WORKERS
