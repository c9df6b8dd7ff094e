"""Framing, ordering, cancels and errors, through the pipes."""

import json
import time

import psutil
import pytest

from tests.host import META, Host, chat, generate, user

LONG = {"max_tokens": 3500, "speculate": False}


@pytest.fixture
def host(driver, tiny):
    host = driver(tiny("llama"))
    yield host
    host.write(chat("still there?", max_tokens=5))
    assert len(host.stream()[0]) == 5


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"method": "chat", oops', "invalid JSON"),
        (b'{"method": "chat", "messages": [', "invalid JSON"),
        (b"[1]", "object"),
        (b"42", "object"),
        (b"{}", "no method"),
        (b'{"method": "dance"}', "dance"),
        (b'{"method": []}', "unknown method"),
        (b"\x80\x81\xfe", "UTF-8"),
    ],
)
def test_a_bad_line_gets_one_error_then_the_next_is_served(host, line, cause):
    host.write(line + b"\n", {"method": "ready"})
    error = json.loads(host.frame())
    assert (cause in error["error"], error["code"]) == (True, "invalid_request")
    assert host.frame() == "{}"


@pytest.mark.parametrize(
    ("request_", "named", "code"),
    [
        *[(chat("hi", max_tokens=bad), "max_tokens", None) for bad in (0, -1, 2.5, True, "8")],
        *[(chat("hi", temperature=bad), "temperature", None) for bad in (-1, 2.1)],
        (chat("hi", temperature=float("nan")), "invalid JSON", None),
        (chat("hi", temperature=float("inf")), "invalid JSON", None),
        (chat([]), "messages", None),
        (chat([{"role": "wizard", "content": "hi"}]), "role", None),
        *[(generate(bad), "prompt", None) for bad in ([999999999], [-1], [], "", [2**70])],
        (chat("hi", logit_bias={"999999": 1}), "logit_bias", None),
        (chat("hi", num_beams=2, n=3), "num_beams", None),
        (chat("hi", num_beams=65), "limits.beams", "limit_exceeded"),
        (chat("hi", stop=["x"] * 65), "limits.stop_strings", "limit_exceeded"),
        (chat("hi", {"primer": "Yes", "images": ["a.png"]}), "image", "unsupported"),
        (generate([65] * 5000), "context length exceeded", "context_overflow"),
        (chat("hi", top_p=7) | {"method": "render"}, "top_p", None),
        (chat("a" * 5000) | {"method": "render"}, "context length exceeded", "context_overflow"),
    ],
)
def test_a_bad_field_is_named_before_any_text(host, request_, named, code):
    host.write(request_)
    error = json.loads(host.frame())
    assert named in error["error"]
    assert code in (None, error["code"])


def test_an_overflow_gives_both_numbers(host):
    error = host.plain(**generate([65] * 5000))["error"]
    assert "5000" in error and "4096" in error


def test_absent_null_and_unknown_fields_are_defaults(host):
    base = {"method": "chat", "messages": [user("hi")]}
    host.write(base, base | {"options": None, "tools": None, "id": None, "color": 1})
    assert [host.stream()[1]["generation_tokens"] for _ in range(2)] == [1000, 1000]
    host.write(chat("hi", top_p=None, stop=None, flavour=1, trust_remote_code=True))
    assert host.stream()[1]["generation_tokens"] == 16
    assert "flavour" in host.stderr


def test_a_whole_number_may_have_a_decimal_point(host):
    spelled = host.chat("hi", max_tokens=6.0, seed=3.0, top_k=40.0, temperature=1.0)
    assert spelled.text == host.chat("hi", max_tokens=6, seed=3, top_k=40, temperature=1).text
    assert "max_tokens" in host.chat("hi", max_tokens=6.5).error


def test_plain_replies_keep_their_order_while_they_run_together(host):
    requests = [generate("a", max_tokens=200), generate("b", max_tokens=2)]
    host.write(*requests, {"method": "tokenize", "text": "c"})
    assert [len(host.stream()[0]) for _ in requests] == [200, 2]
    assert json.loads(host.frame()) == {"token_ids": [99], "token_count": 1, "error": None}


def test_a_cancel_in_the_same_write_ends_that_stream_only(host):
    cancel = {"method": "cancel"}
    host.write(cancel, generate("a", **LONG), cancel, cancel, generate("b"))
    assert [host.stream()[1]["finish_reason"] for _ in range(2)] == ["cancelled", "length"]


def test_a_cancel_during_a_prefill_ends_it_within_a_chunk(tiny):
    with Host(tiny("mamba", context=40_000)) as host:
        request = host.send(**generate([66] * 39_000))
        first = host.until(request, "progress")[-1]
        host.cancel(request)
        assert host.answer(request).finish_reason == "cancelled"
        assert host.stats()["computed_tokens"] <= 3 * first["done"]


def test_tagged_events_never_land_inside_a_plain_reply(tiny):
    with Host(tiny("llama")) as host:
        plain = generate("p", max_tokens=100)
        host.write(generate("t", max_tokens=300) | {"id": "t"}, plain, plain)
        frames = [host.frame()]
        while '"type":"done"' not in frames[-1]:
            frames.append(host.frame())
        host.write(plain)
        expected = host.stream()[0]
    assert [frame.split(META)[0] for frame in frames if META in frame] == [expected] * 2
    events = [json.loads(frame) for frame in frames if META not in frame]
    assert sum(len(event.get("text", "")) for event in events) == 300


def test_a_duplicate_or_unreadable_id_is_an_error_without_an_id(tiny):
    with Host(tiny("llama")) as host:
        first = host.send(**generate("a", **LONG))
        host.write(generate("b") | {"id": first}, generate("b") | {"id": 1.5}, b"{nope\n")
        errors = [host.event(None)["error"] for _ in range(3)]
        host.cancel(first)
        assert host.answer(first).finish_reason == "cancelled"
        host.write(generate("b") | {"id": first})
        assert host.answer(first).finish_reason == "length"
    for error, cause in zip(errors, ["in flight", "id must be", "invalid JSON"], strict=True):
        assert cause in error


def test_frame_delimiters_in_text_do_not_break_the_frames(host):
    for byte in (0, 0x1E):
        host.write(generate("a", {"primer": "x\0y\x1e"}, logit_bias={byte: 100}))
        text, meta = host.stream()
        assert (text, meta["generation_tokens"]) == ("xy", 16)


def test_a_host_that_stops_reading_pauses_the_driver_and_loses_nothing(tiny):
    with Host(tiny("llama")) as host:
        host.ask("ready")
        ids = [host.send(**generate(str(i), max_tokens=1500, logprobs=20)) for i in range(4)]
        usage, used = psutil.Process(host.process.pid), -1
        while used != (used := usage.cpu_times().user // 0.1):
            time.sleep(1)
        stats = host.send("stats")
        assert host.answer(stats).result["queue"]["running"] == 4
        assert [len(host.answer(request_id).text) for request_id in ids] == [1500] * 4


def test_ready_reports_loading_and_requests_may_come_before_it(tiny):
    with Host(tiny("llama")) as host:
        ready, early = host.together([{"method": "ready"}, generate("a")])
    assert (ready.result, len(early.text)) == ({}, 16)
    assert ready.of_type("progress")[-1] | {"id": 0} == {
        "id": 0,
        "type": "progress",
        "stage": "load",
        "done": 2,
        "total": 2,
    }


def test_prompts_are_logged_only_under_mlx_debug(tiny):
    for debug in ("", "1"):
        with Host(tiny("llama"), env={"MLX_DEBUG": debug}) as host:
            host.chat("a secret")
            assert ("a secret" in host.stderr) == bool(debug)
