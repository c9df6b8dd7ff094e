"""`mlx-driver batch`."""

import json
import subprocess
import time

import psutil
import pytest

from tests.host import command, system, user

FLAGS = ("--temperature", 0, "--max-tokens", 16)


@pytest.fixture
def batch(tiny, tmp_path):
    def run(source, *flags, stdin=None):
        arguments = command("batch", tiny("llama"), source, tmp_path / "out.jsonl", *FLAGS, *flags)
        return subprocess.run(arguments, input=stdin, capture_output=True, text=True)

    return run


def results(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]


def test_each_line_gets_its_result_in_order_and_a_rerun_does_only_what_is_missing(
    batch, tiny, driver, tmp_path
):
    host, source, target = driver(tiny("llama")), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    schema = {"type": "json_schema", "schema": {"const": [1]}}
    lines = [
        json.dumps(
            {"id": "long", "messages": [user("a")], "options": {"max_tokens": 300}}
        ).encode(),
        b'{"messages": [',
        b"",
        '"café"'.encode(),
        '"café"'.encode("latin-1"),
        json.dumps({"prompt": "b", "response_format": schema}).encode(),
        b'{"method": "tokenize", "text": "c"}',
    ]
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    assert batch(source, "--system", "Be odd.").returncode == 1
    first = results(tmp_path)
    assert [each["line"] for each in first] == [1, 2, 4, 5, 6, 7]
    assert (first[0]["id"], first[0]["usage"]["generation_tokens"]) == ("long", 300)
    assert "invalid JSON" in first[1]["error"] and "UTF-8" in first[3]["error"]
    assert first[2]["text"] == host.chat([system("Be odd."), user("café")]).text
    assert (first[4]["object"], first[5]["result"]["token_ids"]) == ([1], [ord("c")])

    lines[1], lines[4] = b'"mended"', b'{"prompt": "too", "options": {"max_tokens": null}}'
    source.write_bytes(b"\n".join(lines))
    target.write_bytes(target.read_bytes()[:-9])
    assert batch(source, "--system", "Be odd.").returncode == 0
    second = results(tmp_path)
    # A result that was computed again would have another seed and other timings.
    assert [old == new for old, new in zip(first, second, strict=True)] == [1, 0, 1, 0, 1, 1]
    assert second[1]["text"] == host.chat([system("Be odd."), user("mended")]).text

    assert second[3]["usage"]["generation_tokens"] == 16

    whole = target.read_bytes()
    other = batch(source, "--system", "Be even.")
    assert (other.returncode, "another request" in other.stderr) == (2, True)
    assert target.read_bytes() == whole


@pytest.mark.parametrize("content", ["my notes", '{"prompt": "Hi"}\n', '{"line":1}\n'])
def test_a_file_that_holds_something_else_is_left_alone(batch, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    assert batch("-", stdin='"Hi"\n').returncode == 2
    assert (tmp_path / "out.jsonl").read_text() == content


@pytest.mark.parametrize("document", [["Why?", "How?"], {"prompt": "a", "stop": ["b"]}])
def test_a_json_document_is_refused_whole(batch, tmp_path, document):
    done = batch("-", stdin=json.dumps(document, indent=2))
    assert (done.returncode, "is not JSON Lines" in done.stderr) == (2, True)
    assert not (tmp_path / "out.jsonl").exists()


def test_lines_that_a_crash_interrupts_are_run_again(tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    slow = json.dumps({"prompt": "slow", "options": {"max_tokens": 3000, "speculate": False}})
    source.write_text(f'"quick"\n{slow}\n')
    with subprocess.Popen(command("batch", tiny("llama"), source, target, *FLAGS)) as process:
        while not (target.exists() and target.stat().st_size) and process.poll() is None:
            time.sleep(0.002)
        (driver,) = psutil.Process(process.pid).children()
        driver.kill()
    assert process.returncode == 0
    assert [each["usage"]["generation_tokens"] for each in results(tmp_path)] == [16, 3000]
