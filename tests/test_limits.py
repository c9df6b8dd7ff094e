"""Past a limit comes a cheap refusal. Short of memory, requests wait or make way."""

import json
import random
import resource
import sys

import psutil
import pytest
from tokenizers import Tokenizer

from mlx_driver.utils.chat.text import Decoder, TextStream
from mlx_driver.utils.protocol.limits import LIMITS
from tests.host import Host, chat, generate, user

HUGE = {"type": "json_schema", "schema": {"description": "a" * LIMITS.schema_bytes}}
REFUSALS = {
    "request_bytes": lambda: b'{"a":[' + b'"",' * LIMITS.request_bytes + b'""]}\n',
    "nesting": lambda: b'{"a":' * 100_000 + b"\n",
    "schema_bytes": lambda: chat("a", response_format=HUGE),
    "beams": lambda: chat("a", num_beams=10**12),
    "stop_strings": lambda: chat("a", stop=["a"] * 100_000),
    "stop_string_length": lambda: chat("a", stop="a" * 1_000_000),
    "logprobs": lambda: chat("a", logprobs=10**12),
    "context length": lambda: chat("a " * 15_000_000),
}
# Short reservations and a short backlog bring on at once what takes long replies otherwise.
CRAMPED = """
from mlx_driver.stdio import outbox
from mlx_driver.backends.engine import scheduler
from mlx_driver.cli import main

scheduler.RESERVED_REPLY, outbox.BACKLOG = 8, 200
main()
"""


def cramped(*arguments):
    return [sys.executable, "-c", CRAMPED, *map(str, arguments)]


def prompt(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", layers=2)


def memory_for(host, free):
    return "--memory", host.stats()["memory"]["weights"] + free


@pytest.mark.skipif(sys.platform != "linux", reason="caps a running process with prlimit")
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_fits_in_a_little_memory_and_processor_time(driver, model, name):
    host = driver(model, "--cache-memory", "1M", "--device", "cpu")  # CUDA compiles as it goes.
    usual = host.chat("a", response_format={"type": "json_object"}).text
    process = psutil.Process(host.process.pid)
    caps = {
        resource.RLIMIT_AS: process.memory_info().vms + (512 << 20),
        resource.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + 5,
    }
    for kind, cap in caps.items():
        process.rlimit(kind, (cap, process.rlimit(kind)[1]))
    host.write(REFUSALS[name]())
    refusal = json.loads(host.frame())
    assert name in refusal["error"]
    assert refusal["code"] == ("context_overflow" if " " in name else "limit_exceeded")
    assert host.chat("a", response_format={"type": "json_object"}).text == usual


def test_a_full_queue_refuses_one_more_and_can_be_cancelled(tiny):
    with Host(tiny("llama", layers=2, context=131_072)) as host:
        held = [host.tagged(**generate("a", max_tokens=100_000)) for _ in range(4096)]
        host.write(*held)
        assert "queued_requests" in host.generate("a").error
        host.write(*[{"method": "cancel", "id": each["id"]} for each in reversed(held)])
        assert {host.answer(each["id"]).finish_reason for each in held} == {"cancelled"}
        assert host.generate("a").finish_reason == "length"


def test_requests_in_flight_are_limited_in_bytes_too(tiny):
    padding = "x" * (LIMITS.queued_bytes // 9 - 1000)
    with Host(tiny("llama", layers=2, context=131_072)) as host:
        held = [host.send(**generate("a", max_tokens=100_000), padding=padding) for _ in range(9)]
        assert "queued_bytes" in host.ask(**generate("a"), padding="x" * 10_000).error
        for request in held:
            host.cancel(request)
        assert {host.answer(request).finish_reason for request in held} == {"cancelled"}
        assert host.ask(**generate("a"), padding=padding).finish_reason == "length"


def test_the_cache_does_not_refill_into_room_that_is_reserved(driver, model):
    with Host(model, *memory_for(driver(model), 2 << 20), "--cache-memory", "2MiB") as host:
        request = host.send(**generate(prompt(0, 2800), max_tokens=1000, speculate=False))
        host.until(request, "text")
        stats = host.stats()
        host.cancel(request)
    assert stats["queue"]["running"] == 1
    assert stats["memory"]["active"] + stats["cache"]["memory"]["bytes"] <= 2 << 20


def test_a_reply_that_would_fill_the_memory_by_itself_ends_as_length(driver, model):
    with Host(model, *memory_for(driver(model), 512 << 10)) as host:
        answer = host.generate("a", max_tokens=4000)
    assert (answer.finish_reason, 500 < answer.generation_tokens <= 1024) == ("length", True)
    assert answer.text == driver(model).generate("a", max_tokens=answer.generation_tokens).text


@pytest.mark.parametrize("path", [(), ("--stock-ops",)], ids=["default", "lazy"])
def test_replies_that_outgrow_the_memory_together_take_turns(driver, model, path):
    options = {"max_tokens": 150, "speculate": False}
    requests = [generate(prompt(i, 20), n=1 + (i == 1), **options) for i in range(3)]
    with Host(model, *memory_for(driver(model), 280 << 10), *path, launch=cramped) as host:
        texts = [answer.text for answer in host.together(requests)]
        assert host.stats()["computed_tokens"] > 4 * (20 + 150), "none had to make way"
    assert texts == [driver(model).ask(**request).text for request in requests]


@pytest.mark.parametrize("free", [1 << 20, 64 << 20], ids=["evicting", "roomy"])
def test_paused_replies_and_followers_of_a_prefix_all_finish(driver, model, free):
    start = prompt(0, 100)
    requests = [generate(start + prompt(i % 5, i % 5 * 20), max_tokens=400) for i in range(12)]
    expected = [answer.text for answer in driver(model).together(requests)]
    with Host(model, *memory_for(driver(model), free), launch=cramped) as host:
        host.write(
            *[request | {"id": i if i % 2 == 0 else None} for i, request in enumerate(requests)]
        )
        texts, plain, unfinished = [""] * 12, iter(range(1, 12, 2)), 12
        while unfinished:
            text, meta, _ = host.frame().partition("\x1e")
            event = {"id": next(plain), "text": text} if meta else json.loads(text)
            texts[event["id"]] += event.get("text", "")
            unfinished -= event.get("type", "done") in ("done", "error")
    assert texts == expected


def test_many_messages_add_no_steps_to_a_recurrent_prefill(driver, tiny):
    host = driver(tiny("hybrid", layers=2))
    answer = host.chat([user(f"turn {i}") for i in range(40)], max_tokens=1)
    assert len(answer.of_type("progress")) <= 12


def test_bytes_that_never_make_a_character_still_stream(model):
    decode = Decoder(Tokenizer.from_file(str(model / "tokenizer.json")))
    tokens = [0xFF] * 100 + list("\ufffd雪😀".encode()) * 5 + list("\ufffd".encode()) * 50
    stream = TextStream(decode, [])
    text = "".join(map(stream.push, tokens))
    rest = stream.flush()
    assert (text + rest, len(rest) < 8) == (decode(tokens), True)
