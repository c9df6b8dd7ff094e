"""`mlx-driver run`, and the other ways to start the driver."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.host import command, system, user, without_gpu_notes

ROOT = Path(__file__).parent.parent


def run(*arguments, stdin="", env=None):
    line, env = command("run", *arguments), os.environ | (env or {})
    return subprocess.run(line, input=stdin, capture_output=True, encoding="utf-8", env=env)


@pytest.fixture
def host(driver, tiny):
    return driver(tiny("llama"))


def test_a_prompt_is_answered_on_stdout_with_the_speed_on_stderr(host, tiny):
    flags = ["--max-tokens", 9, "--temperature", 1.5, "--top-p", 0.9, "--seed", 3]
    result = run(tiny("llama"), "--prompt", "Hi", "--system", "Be odd.", *flags)
    options = {"max_tokens": 9, "temperature": 1.5, "top_p": 0.9, "seed": 3}
    assert result.stdout == host.chat([system("Be odd."), user("Hi")], **options).text + "\n"
    assert (result.returncode, "tok/s" in result.stderr, "Be odd" in result.stderr) == (
        0,
        True,
        False,
    )


def test_raw_continues_the_prompt_and_is_the_default_without_a_template(host, tiny):
    flags = ["--max-tokens", 2, "--temperature", 0]
    raw = run(tiny("llama"), "--raw", "--prompt", "Hi", *flags)
    assert raw.stdout == host.generate("Hi", max_tokens=2).text + "\n"
    assert run("openai-community/gpt2", "--prompt", "1, 2, 3, 4,", *flags).stdout == " 5,\n"


def test_piped_text_and_every_question_are_one_prompt(host, tiny):
    flags = ["--max-tokens", 16, "--temperature", 0]
    piped = "\ufeffone\r\n\r\ntwo\r\n"
    result = run(tiny("llama"), "-p", "Why?", "And", *flags, "how?", stdin=piped)
    assert result.stdout == host.chat("one\n\ntwo\n\nWhy?\n\nAnd how?").text + "\n"
    assert run(tiny("llama"), *flags, stdin=piped).stdout == host.chat("one\n\ntwo").text + "\n"


def test_json_gives_the_whole_result_with_the_object_that_fits_the_schema(tiny, tmp_path):
    schema = {"type": "object", "properties": {"ok": {"const": "雪"}}, "required": ["ok"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    done = run(
        tiny("llama"),
        "--schema",
        tmp_path / "schema.json",
        "--json",
        "Well?",
        env={"PYTHONIOENCODING": "ascii"},
    )
    result = json.loads(done.stdout)
    assert (result["object"], result["finish_reason"]) == ({"ok": "雪"}, "stop")
    assert result["usage"]["prompt_tokens"] > len("Well?")


@pytest.mark.parametrize(
    ("typed", "meant"), [("rnu", "run"), ("verfy", "verify"), ("pull", "models pull")]
)
def test_a_mistyped_command_gets_a_suggestion_and_is_not_taken_for_a_model(typed, meant):
    done = subprocess.run(command(typed), input="", capture_output=True, text=True)
    assert (done.returncode, f"`mlx-driver {meant}`" in done.stderr) == (2, True)


def test_candidates_are_printed_best_first(host, tiny):
    result = run(tiny("llama"), "--prompt", "Hi", "--max-tokens", 16, "--num-beams", 20, "-n", 3)
    printed = re.findall(r"^\d\. \[\S+\] (.*)$", result.stdout, re.MULTILINE)
    expected = host.chat("Hi", num_beams=20, n=3, temperature=1).candidates
    assert printed == [candidate["text"] for candidate in expected]


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--temperature", 9], "temperature"), (["--adapter", "/none"], "/none")]
)
def test_a_failure_is_one_line_and_a_status(tiny, flags, cause):
    result = run(tiny("llama"), "--prompt", "Hi", *flags)
    lines = without_gpu_notes(result.stderr).count("\n")
    assert (result.returncode, result.stdout, lines) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize("entry", [["-m", "driver"], ["__main__.py"]])
def test_the_checkout_starts_as_a_module_and_as_hosts_start_it(tiny, entry):
    line = [sys.executable, *entry, tiny("llama"), "--text-only"]
    result = subprocess.run(line, input=b'{"method":"capabilities"}', capture_output=True, cwd=ROOT)
    assert (result.returncode, json.loads(result.stdout.rstrip(b"\0"))["model_kind"]) == (0, "lm")
