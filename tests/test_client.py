"""The Python client, on real drivers. The raw pipe is its oracle."""

import asyncio
import dataclasses
import enum
import functools
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import psutil
import pydantic
import pytest
from PIL import Image

from mlx_driver import (
    DriverError,
    GenerateOptions,
    LoadOptions,
    Tool,
    events,
    load,
    load_async,
)
from mlx_driver.utils.protocol.requests import Options
from mlx_driver.utils.settings import Settings
from tests.host import user
from tests.server import eventually
from tests.tiny_vision import picture

GREEDY = {"temperature": 0, "max_tokens": 16}
LONG = 1 << 16
ENDLESS = {"max_tokens": LONG - 100, "speculate": False, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", layers=2, context=LONG)


@pytest.fixture(scope="module")
def model(folder):
    with load(folder) as model:
        yield model


def failure(call, *arguments, **options):
    with pytest.raises(DriverError) as caught:
        call(*arguments, **options)
    return caught.value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_call_gives_what_the_pipe_gives(model, folder, driver, tmp_path):
    host = driver(folder)
    expected = host.chat("Hi", temperature=1, seed=3, logprobs=1)
    reply = model.chat("Hi", max_tokens=16, seed=3, logprobs=1)
    assert (reply.text, reply.finish_reason, reply.seed) == (expected.text, "length", 3)
    assert [entry.id for entry in reply.logprobs] == expected.tokens
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert reply.message == {"role": "assistant", "content": expected.text}
    assert model.complete([72, 105], **GREEDY).text == host.generate("Hi").text
    assert model.tokenize("Hé") == list("Hé".encode())
    assert (
        model.tokenize([user("Hi")])
        == host.ask("tokenize", messages=[user("Hi")]).result["token_ids"]
    )
    saved = model.prefill("Remember this.", cache_path=tmp_path / "prompt.cache")
    again = model.chat("Remember this.", cache_path=tmp_path / "prompt.cache", **GREEDY)
    assert (again.usage.cache_loaded, again.usage.cached_tokens) == (True, saved.token_count)
    warmed = model.prefill("Keep this in memory.").token_count
    assert model.chat("Keep this in memory.", **GREEDY).usage.cached_tokens == warmed
    assert model.stats().memory.weights == host.stats()["memory"]["weights"]
    assert model.capabilities()["model_kind"] == "lm"


def test_a_stream_gives_text_events_and_progress(model):
    progress = []
    stream = model.stream("A new prompt", on_progress=progress.append, **GREEDY)
    assert "".join(stream) == stream.result().text == model.chat("A new prompt", **GREEDY).text
    first, *rest = stream.events()
    assert [first] == progress and first.done == stream.result().usage.prompt_tokens
    assert all(isinstance(event, events.Text) for event in rest)


def test_leaving_a_loop_cancels_the_reply_and_keeps_what_was_made(model):
    stream = model.stream("Hi", **ENDLESS)
    for text in stream:
        first = text
        break
    reply = stream.result()
    assert (reply.finish_reason, reply.text.startswith(first)) == ("cancelled", True)
    model.stream("Nobody reads this", **ENDLESS)
    eventually(lambda: model.stats().queue.running == 0)


def test_calls_from_threads_are_batched_and_each_gets_its_own_reply(model):
    def ask(number):
        return model.chat(f"Thread {number}", temperature=0, max_tokens=300, speculate=False).text

    before = model.stats().steps
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(ask, range(6)))
    assert model.stats().steps - before < 5 * 300
    assert texts == list(map(ask, range(6)))


class Size(enum.Enum):
    SMALL = "small"


class PydanticOrder(pydantic.BaseModel):
    size: Size
    count: Annotated[int, pydantic.Field(ge=7, le=7)]


@dataclasses.dataclass
class PlainOrder:
    size: Size
    count: Annotated[int, msgspec.Meta(ge=7, le=7)]


@dataclasses.dataclass
class MixedOrder:
    size: Size
    count: Annotated[int, pydantic.Field(ge=7, le=7)]


@pytest.mark.parametrize("kind", [PydanticOrder, PlainOrder, MixedOrder])
def test_a_type_constrains_the_reply_and_is_what_comes_back(model, kind):
    assert model.chat("Order", schema=kind).object == kind(size=Size.SMALL, count=7)


def test_a_reply_that_misses_its_schema_is_an_error_that_holds_it(model):
    class Fussy(pydantic.BaseModel):
        word: Literal["no"]

        @pydantic.field_validator("word")
        @classmethod
        def refuse(cls, _):
            raise ValueError("never")

    assert model.chat("Hi", schema={"const": [1, None]}).object == [1, None]
    refused = failure(model.chat, "Hi", schema=Fussy)
    assert (refused.code, "no" in refused.partial.text) == ("invalid_output", True)
    cut = failure(model.chat, "Hi", schema={"type": "string", "minLength": 99}, max_tokens=3)
    assert (cut.code, cut.partial.finish_reason) == ("incomplete_output", "length")


def order(size: Size, user_id: int, count: Literal[2] = 2):
    """Order a pizza."""
    return {"size": size, "count": count, "user": user_id}


def test_a_function_is_described_by_its_signature_without_what_is_bound():
    function = Tool(functools.partial(order, user_id=5)).definition["function"]
    assert (function["name"], function["description"]) == ("order", "Order a pizza.")
    assert list(function["parameters"]["properties"]) == ["size", "count"]
    assert function["parameters"]["required"] == ["size"]


ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}


def test_the_tool_loop_runs_calls_and_returns_the_answer_with_the_history(model):
    given, steps = [user("Feed me")], []
    tools = [functools.partial(order, user_id=5)]
    run = model.run_tools(
        given, tools=tools, max_steps=2, on_step=steps.append, max_tokens=150, **ONE_CALL
    )
    assert given == [user("Feed me")] and steps == run.steps
    _, call, result, answer = run.messages
    assert result["content"] == '{"size": "small", "count": 2, "user": 5}'
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]
    assert answer == run.message == {"role": "assistant", "content": run.text}
    assert run.usage.cached_tokens >= steps[0].usage.prompt_tokens


def test_a_tools_failure_goes_to_the_model_and_the_loops_failure_keeps_the_history(model):
    def broken():
        raise OSError("the oven is cold")

    def flood():
        return "x" * LONG

    run = model.run_tools("Hi", tools=[broken], max_tokens=80, **ONE_CALL)
    assert run.messages[2]["content"] == "Error: the oven is cold"
    error = failure(model.run_tools, "Hi", tools=[flood], **ONE_CALL)
    assert (error.code, error.details["context_length"]) == ("context_overflow", LONG)
    assert [message["role"] for message in error.messages] == ["user", "assistant", "tool"]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"max_token": 5}, "invalid_request", "max_token"),
        ({"temperature": 9}, "invalid_request", "temperature"),
        ({"temperature": float("nan")}, "invalid_request", "JSON"),
        ({"images": "photo.png"}, "invalid_request", "list"),
        ({"schema": object()}, "invalid_request", "schema"),
        ({"template_args": {"x": nested(200)}}, "limit_exceeded", "nesting"),
        ({"template_args": {"x": nested(5000)}}, "limit_exceeded", "nesting"),
        ({"primer": "x" * 1024, "stop": ["y" * 1024] * LONG}, "limit_exceeded", "request_bytes"),
    ],
)
def test_a_bad_call_fails_alone(model, options, code, cause):
    pid = model.pid
    error = failure(model.chat, "Hi", **options)
    assert (error.code, cause in str(error)) == (code, True)
    assert model.chat("A lone \ud83d surrogate", max_tokens=1).text and model.pid == pid


def test_every_option_and_flag_of_the_driver_is_a_keyword():
    assert {*Options.__struct_fields__} - GenerateOptions.__optional_keys__ == {"trust_remote_code"}
    flags = {field.name for field in dataclasses.fields(Settings)}
    assert flags - LoadOptions.__optional_keys__ == {"model"}


def test_a_score_is_the_sum_of_a_replys_logprobs(model):
    for ask, prompt in ((model.chat, [user("Hi")]), (model.complete, "Hi"), (model.complete, [72])):
        reply = ask(prompt, temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0)
        own, other = model.score(prompt, [reply.text, "\n"]).scores
        assert own.logprob == pytest.approx(sum(x.logprob for x in reply.logprobs), abs=1e-3)
        assert (own.greedy, other.greedy, reply.prompt_logprobs[0]) == (True, False, None)


def test_a_method_that_the_model_lacks_is_unsupported(model):
    assert failure(model.embed, "a").code == failure(model.rerank, "q", ["a"]).code == "unsupported"


def test_an_image_may_be_a_path_bytes_a_url_or_from_pillow(tiny, tmp_path, monkeypatch):
    path = Path(picture(tmp_path, 1))
    with load(tiny("vlm")) as model:
        monkeypatch.chdir(tmp_path)
        forms = (path, path.name, path.as_uri(), path.read_bytes(), Image.open(path))
        texts = {model.chat("What?", images=[form], **GREEDY).text for form in forms}
        parts = [{"type": "image", "image": path}, {"type": "text", "text": "What?"}]
        assert texts == {model.chat([user(parts)], **GREEDY).text}
        assert model.chat("What?", images=[picture(tmp_path, 2)], **GREEDY).text not in texts


def test_asyncio_has_the_same_calls_and_a_cancelled_task_cancels_its_reply(model, folder):
    async def pizza(size: Size):
        await asyncio.sleep(0)
        return size.name

    async def main():
        async with load_async(folder) as other:
            replies = await asyncio.gather(*(other.chat(text, **GREEDY) for text in "ab"))
            assert [x.text for x in replies] == [model.chat(x, **GREEDY).text for x in "ab"]
            assert "".join([text async for text in other.stream("a", **GREEDY)]) == replies[0].text
            run = await other.run_tools("Hi", tools=[pizza], max_tokens=99, **ONE_CALL)
            assert run.messages[2]["content"] == "SMALL"

            stream = other.stream("Hi", **ENDLESS)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.result(), 0.05)
            assert (await stream.result()).finish_reason == "cancelled"
            async for _ in (stream := other.stream("Hi", **ENDLESS)):
                break
            assert (await stream.result()).finish_reason == "cancelled"
            pid, pending = other.pid, other.stream("Hi", **ENDLESS)
        assert gone(pid)
        with pytest.raises(DriverError, match="closed"):
            await pending.result()
        assert "needs load_async" in str(failure(model.run_tools, "Hi", tools=[pizza]))

    asyncio.run(main())


def test_a_stuck_driver_times_out_a_crash_fails_its_calls_and_the_next_call_restarts(folder):
    stages = []
    model = load(folder, on_progress=lambda progress: stages.append(progress.stage))
    assert "load" in stages
    stream, first = model.stream("Hi", **ENDLESS), model.pid
    text = next(reading := iter(stream))
    os.kill(first, signal.SIGSTOP)
    # The request is more than the pipe holds, so sending it must not be what waits.
    assert failure(model.chat, "x" * (1 << 20), timeout=0.05).code == "timeout"
    os.kill(first, signal.SIGKILL)
    crash = failure(list, reading)
    assert (crash.code, crash.partial.text.startswith(text)) == ("crashed", True)
    assert model.chat("Hi", **GREEDY).text
    second = model.pid
    assert second != first
    del model, stream, reading, crash
    gc.collect()
    eventually(lambda: gone(second))


def test_a_load_that_fails_says_why():
    error = failure(load, "/no/such/model")
    assert (error.code, "/no/such/model" in str(error)) == ("load_failed", True)
    assert "invalid choice" in str(failure(load, "/no/such/model", dtype="float8"))
    assert "unknown option" in str(failure(load, "/no/such/model", dtpye="float32"))


PARENT = """
import os, sys, time
from mlx_driver import DriverError, load

model = load(sys.argv[1])
assert model.chat("Hi", max_tokens=1).text
assert not {"mlx", "mlx_lm", "numpy", "pydantic", "asyncio"} & sys.modules.keys()
if not os.fork():
    try:
        model.chat("Hi")
    except DriverError as error:
        print(model.pid, os.getpid(), error.code, flush=True)
time.sleep(60)
"""


def test_the_driver_dies_with_its_parent_even_when_a_fork_lives_on(folder):
    with subprocess.Popen([sys.executable, "-c", PARENT, folder], stdout=subprocess.PIPE) as parent:
        driver, fork, code = parent.stdout.readline().split()
        parent.kill()
    try:
        eventually(lambda: gone(int(driver)))
        assert (code, gone(int(fork))) == (b"closed", False)
    finally:
        os.kill(int(fork), signal.SIGKILL)


def test_the_example_agent_answers_from_its_tool():
    example = Path(__file__).parents[1] / "examples" / "agent.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed == "temperature(Oslo)\nAnswer(celsius=14)\n"
