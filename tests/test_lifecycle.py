"""However the driver is ended, it leaves no traceback, no process and no request unanswered."""

import json
import os
import pty
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.endurance import kills, soak
from tests.host import META, TIMEOUT, Host, chat, command, generate, user

ENDLESS = generate("go", max_tokens=100_000)
NEVER_LOADS = """
import threading
from mlx_driver.cli import main
from mlx_driver.handlers.session import Session

Session._read_processor = lambda *_: threading.Event().wait()
main()
"""


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", layers=2, context=131_072)


def never_loads(*arguments):
    return [sys.executable, "-c", NEVER_LOADS, *map(str, arguments)]


def line(request):
    return json.dumps(request).encode() + b"\n"


def assert_clean(process, status, stderr):
    """The process must have been started in a session of its own."""
    assert (process.wait(TIMEOUT), "Traceback" in stderr()) == (status, False), stderr()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_the_end_of_input_answers_everything_received(model):
    host = Host(model, start_new_session=True)
    host.write(*[generate("a")] * 100, line(generate("a")).rstrip())
    host.process.stdin.close()
    assert {host.stream()[1]["generation_tokens"] for _ in range(101)} == {16}
    assert_clean(host.process, 0, lambda: host.stderr)


@pytest.mark.parametrize("state", ["loading", "idle", "generating"])
@pytest.mark.parametrize("transport", ["pipe", "socket"])
def test_a_closed_stdout_ends_it_though_stdin_stays_open(model, transport, state):
    ours, theirs = os.pipe() if transport == "pipe" else (s.detach() for s in socket.socketpair())
    os.set_blocking(theirs, transport == "pipe")  # Node's sockets do not block.
    launch = never_loads if state == "loading" else command
    pipes = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": subprocess.PIPE}
    with subprocess.Popen(launch(model), **pipes, bufsize=0, start_new_session=True) as process:
        os.close(theirs)
        first = {"loading": {"method": "capabilities"}, "idle": {"method": "ready"}}
        process.stdin.write(line(first.get(state, ENDLESS)))
        assert os.read(ours, 1 << 16)
        os.close(ours)
        assert_clean(process, 0, lambda: process.stderr.read().decode())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_open_streams_and_finishes_cache_writes(model, tmp_path, number):
    host = Host(model, "--cache-dir", tmp_path, start_new_session=True)
    ids = [host.send(**ENDLESS) for _ in range(80)]  # Some run, and some wait.
    host.ask("stats")
    host.until(ids[0], "text")
    host.process.send_signal(number)
    assert {host.answer(each).finish_reason for each in ids} == {"cancelled"}
    assert_clean(host.process, 128 + number, lambda: host.stderr)
    assert not list(tmp_path.rglob("*.tmp"))
    with Host(model, "--cache-dir", tmp_path) as host:
        assert host.generate("go").cached_tokens == 1


def test_a_signal_while_loading_still_ends_every_request(model):
    host = Host(model, launch=never_loads, start_new_session=True)
    stream, ready = host.send(**ENDLESS), host.send("ready")
    host.until(ready, "progress")
    host.process.terminate()
    assert host.answer(stream).finish_reason == "cancelled"
    assert "signal" in host.answer(ready).error
    assert_clean(host.process, 143, lambda: host.stderr)


def test_a_signal_ends_it_while_the_host_is_not_reading(model):
    host = Host(model, start_new_session=True)
    host.ask("ready")
    host.send("tokenize", text="a" * 200_000)
    host.process.stdout.read(1)
    host.process.terminate()
    assert_clean(host.process, 143, lambda: host.stderr)


def test_a_signal_during_the_imports_is_no_traceback(model):
    script = (
        "import signal, sys\n"
        "from mlx_driver.cli import main\n"
        "sys.addaudithook(lambda event, args: event == 'import'"
        " and args[0] == 'mlx_driver.stdio.server' and signal.raise_signal(signal.SIGINT))\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", script, model], input=b"", capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.parametrize("how", ["from the start", "by the host"])
def test_a_closed_stderr_costs_no_reply(model, how):
    unread, stderr = os.pipe()
    os.close(unread)
    done = subprocess.run(
        command(model),
        input=line(generate("a", noted_on_stderr=1)),
        stdout=subprocess.PIPE,
        stderr=stderr,
        preexec_fn=(lambda: os.close(2)) if how == "from the start" else None,
    )
    os.close(stderr)
    text, meta = done.stdout.decode().split(META)
    assert (done.returncode, len(text), meta.count("\0")) == (0, 16, 1)


def test_more_cache_files_than_descriptors_can_be_in_flight(model, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # As on macOS.

    with Host(model, "--cache-dir", tmp_path / "managed", preexec_fn=limit) as host:
        host.chat("CUDA holds dozens of descriptors itself.")
        usual = psutil.Process(host.process.pid).num_fds()
        fields = [
            {"messages": [user(str(i))], "cache_path": str(tmp_path / str(i))} for i in range(300)
        ]
        saved = host.together([{"method": "cache_prefill", **each} for each in fields])
        assert all(answer.result["token_count"] for answer in saved)
        answers = host.together([chat([], each, max_tokens=1) for each in fields])
        assert all(answer.cache_loaded for answer in answers)
        assert psutil.Process(host.process.pid).num_fds() < usual + 24


def test_a_terminal_gets_a_hint_a_reply_on_its_own_line_and_ends_at_ctrl_d(model):
    ours, theirs = pty.openpty()
    pipes = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(model), **pipes, start_new_session=True) as process:
        os.write(ours, line(chat("Hello")))
        shown = b""
        while not shown.endswith(b"}\0\r\n"):
            shown += os.read(ours, 1 << 16)
        os.write(ours, b"\x04")
        stderr = process.stderr.read().decode()
        assert_clean(process, 0, lambda: stderr)
    os.close(ours)
    os.close(theirs)
    assert (META.encode() in shown, "Ctrl-D" in stderr) == (True, True)


@pytest.mark.parametrize(("kind", "path"), [("sliding", ()), ("hybrid", ("--stock-ops",))])
def test_a_short_soak_ends_each_request_once_and_rightly(tmp_path, kind, path):
    tally, *_ = soak.run(kind, tmp_path, 200, *path)
    assert tally["ended as cancelled"] and tally["bad line"]


def test_a_kill_during_each_kind_of_cache_write_leaves_nothing_misread(model, tmp_path):
    assert kills.run(model, tmp_path, 2)["answers checked"] == 6
