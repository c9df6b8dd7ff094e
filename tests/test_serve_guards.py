"""What `mlx-driver serve` refuses, and how it shares and gives up its drivers."""

import json
import select
import signal
import socket
import subprocess

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_driver.commands.serve.shares import divide
from mlx_driver.utils.protocol.limits import LIMITS
from tests.host import command, user
from tests.server import Server, eventually
from tests.tiny_vision import picture

CHAT = "/v1/chat/completions"
HI = {"messages": [user("Hi")], "max_tokens": 1}
ENDLESS = {"messages": [user("Hi")], "speculate": False, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny("vlm", layers=2), "--allow-origin", "http://localhost:3000") as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "http://localhost:3001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, headers, status):
    assert server.ask(CHAT, HI, **headers)[0] == server.ask("/v1/models", **headers)[0] == status


def test_an_address_that_others_can_reach_needs_a_key():
    arguments = command("serve", "/no/such/model", "--host", "0.0.0.0", "--api-key", " ")
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, "MLX_DRIVER_API_KEY" in done.stderr) == (1, True)


def test_a_request_names_no_file_and_no_url(server, tmp_path):
    path = picture(tmp_path, 1)
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        for source in (path, f"file://{path}", url):
            for part in (
                {"type": "image_url", "image_url": {"url": source}},
                {"type": "input_image", "image_url": source},
                {"type": "image", "image": source},
                {"type": "image", "data": source},
                {"type": "image", "source": {"type": "url", "url": source}},
                {"type": "tool_result", "content": [{"type": "image", "path": source}]},
            ):
                body = {"messages": [user([part])], "input": [user([part])], "max_tokens": 1}
                for api in (CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
                    assert server.ask(api, body)[0] == 400, (api, part)
        marked = {"messages": [user([{"type": "image"}])], "max_tokens": 1}
        for body in (
            marked | {"images": [path]},
            marked | {"options": {"images": [path]}},
            {"messages": [user("Hi") | {"images": [path]}]},
            HI | {"cache_path": str(tmp_path / "prompt.cache")},
            HI | {"response_format": {"type": "json_schema", "schema": {"$ref": url}}},
        ):
            assert server.ask(CHAT, body)[0] == 400, body
        assert not select.select([bait], [], [], 0)[0]
    assert (
        server.ask(CHAT, HI | {"method": "cache_prefill", "cachePath": f"{path}.cache"})[0] == 200
    )
    assert len(list(tmp_path.iterdir())) == 1


def test_a_body_past_the_limit_is_refused_before_it_is_read(server):
    assert server.ask(CHAT, b"{", Content_Length=str(LIMITS.request_bytes + 1))[0] == 413
    connection = server.send("/health")
    connection.getresponse().read()
    connection.putrequest("POST", CHAT)
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders()
    for _ in range((LIMITS.request_bytes >> 20) + 1):  # The body never ends.
        connection.send(b"100000\r\n" + b" " * (1 << 20) + b"\r\n")
    assert connection.getresponse().status == 413
    connection.close()


def test_a_body_is_read_as_people_write_it_or_refused_with_its_cause(server):
    assert (
        server.ask(CHAT, b"\xef\xbb\xbf" + json.dumps(HI | {"max_tokens": 1.0}).encode())[0] == 200
    )
    assert server.ask(CHAT, HI | {"messages": [user("cut \ud83d")], "stop": None})[0] == 200
    for body, cause in [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"messages": [], "temperature": NaN}', "JSON"),
        (HI | {"temperature": 9}, "temperature"),
        (HI | {"n": 65}, "limits.beams"),
        ({}, "messages"),
    ]:
        status, refusal = server.ask(CHAT, body)
        assert (status, cause in refusal["error"]["message"]) == (400, True), refusal
    assert "POST /v1/chat/completions" in server.ask("/chat/completions", HI)[1]["error"]["message"]


KEY_NAMES = """type role content text name input messages tools tool_choice system prompt n stream
echo seed logprobs include reasoning thinking output_config format namespace output documents query
top_n stream_options call_id model"""
TEXTS = """user assistant message text function custom namespace reasoning function_call \ud83d
function_call_output custom_tool_call tool_use tool_result"""
KEYS, WORDS = st.sampled_from(KEY_NAMES.split()), st.sampled_from(TEXTS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.just(0.5) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
PATHS = (CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")


@settings(max_examples=60)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_no_odd_field_makes_the_server_fail(server, odd):
    sound = HI | {
        "prompt": "a",
        "input": "a",
        "max_output_tokens": 1,
        "query": "q",
        "documents": [],
    }
    for path in PATHS:
        connection = server.send(path, sound | odd)
        response = connection.getresponse()
        assert response.status in (200, 400, 404), (path, response.read())
        response.read()
        connection.close()


def idle(driver):
    return driver.cpu_percent(0.2) < 10


@pytest.fixture(scope="module")
def two(tiny):
    return [str(tiny("llama", layers=2, context=1 << 20, seed=seed)) for seed in (0, 1)]


def test_models_take_turns_in_memory_and_a_dropped_connection_cancels_its_request(two):
    first, second = two
    # Each model claims to need all the memory, so that its replies still have room to go on.
    crowded = "import mlx_driver.commands.serve.shares as s; s.weight_bytes = lambda _: 1 << 30"
    with Server(first, second, "--memory", "2G", preamble=crowded) as server:
        assert list(server.drivers) == [first]
        for stream in (True, False):
            busy = server.send(CHAT, ENDLESS | {"model": first, "stream": stream})
            if not stream:
                eventually(lambda: not idle(server.drivers[first]))
            else:
                assert busy.getresponse().readline().startswith(b"data: ")
            waiting = server.send(CHAT, HI | {"model": second})
            assert not select.select([waiting.sock], [], [], 0.2)[0]
            assert list(server.drivers) == [first]
            busy.close()
            assert waiting.getresponse().status == 200
            assert list(server.drivers) == [second]
            assert server.ask(CHAT, HI | {"model": first})[0] == 200


def test_models_that_fit_together_divide_the_memory_and_others_take_turns():
    shares = divide(1600, {"large": 800, "medium": 700, "encoder": 20})
    assert shares["large"] + shares["encoder"] <= 1600 >= shares["medium"] + shares["encoder"]
    assert min(shares["large"], shares["medium"]) > 1500 and shares["encoder"] > 30
    assert divide(1600, {"a": 100, "b": 100}) == {"a": 800, "b": 800}
    assert divide(1600, {"huge": 3000, "small": 10}) == {"huge": 1600, "small": 1600}


def test_a_key_a_crash_a_dropped_stream_and_a_signal(two):
    with Server(two[0], env={"MLX_DRIVER_API_KEY": "key"}) as server:
        assert server.ask(CHAT, HI)[0] == server.ask(CHAT, HI, Authorization="Bearer kez")[0] == 401
        assert server.ask(CHAT, HI, Authorization="Bearer key", Host="a.example")[0] == 200
        endless = {"stream": True, "extra_body": {"temperature": 0}}
        asked = {"model": two[0], "messages": [user("Hi")], "max_tokens": 1 << 19, **endless}

        with server.openai.chat.completions.create(**asked) as stream:
            next(stream)
        eventually(lambda: idle(server.drivers[two[0]]))

        streams = [
            server.openai.chat.completions.create(**asked),
            server.anthropic.messages.create(**asked),
            server.openai.responses.create(input="Hi", **endless),
        ]
        server.drivers[two[0]].kill()
        with pytest.raises(openai.APIError, match="killed"):
            list(streams[0])
        with pytest.raises(anthropic.APIStatusError, match="killed"):
            list(streams[1])
        assert "killed" in list(streams[2])[-1].response.error.message

        stream = server.openai.chat.completions.create(**asked)
        driver = server.drivers[two[0]]
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert (server.process.wait(), driver.is_running()) == (130, False)
