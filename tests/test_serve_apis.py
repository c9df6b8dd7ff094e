"""`mlx-driver serve` through the official openai and anthropic packages. The pipe is the oracle."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from mlx_driver import load
from tests.host import assistant, system, user
from tests.server import Server
from tests.thinker import thinker
from tests.tiny_models import MARKUP, SPECIAL
from tests.tiny_vision import picture

# The package marks its completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CITY = 'Os "lo"\n雪'
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "const": CITY}, "windy": {"type": "boolean"}},
    "required": ["city", "windy"],
    "additionalProperties": False,
}
ARGUMENTS = [{"city": CITY, "windy": windy} for windy in (False, True)]
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
THINK_END = 256 + len(SPECIAL) + MARKUP.index("</think>")
GREEDY = {"temperature": 0}


class Answer(pydantic.BaseModel):
    word: Literal["yes"]


@pytest.fixture(scope="module")
def names(tiny, tmp_path_factory):
    thinks = thinker(tiny("llama"), tmp_path_factory.mktemp("serve") / "thinker")
    return SimpleNamespace(text=str(tiny("llama")), thinks=str(thinks), sees=str(tiny("vlm")))


@pytest.fixture(scope="module")
def server(names):
    with Server(*vars(names).values()) as server:
        yield server


@pytest.fixture
def host(driver, names):
    return driver(names.text)


def test_models_are_listed_in_both_shapes(server, names):
    served = list(vars(names).values())
    assert [model.id for model in server.openai.models.list()] == served
    assert [model.id for model in server.anthropic.models.list()] == served
    assert server.openai.models.retrieve(names.text).id == names.text


def test_a_chat_completion_is_the_drivers_reply_streamed_or_not(server, names, host):
    messages = [system("Be odd."), user("Hi")]
    expected = host.chat(messages, logprobs=2)
    asked = {"model": names.text, "messages": messages, "max_completion_tokens": 16, **GREEDY}
    whole = server.openai.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [x.token for x in choice.logprobs.content] == [x["text"] for x in expected.logprobs]
    assert len(choice.logprobs.content[0].top_logprobs) == 2
    *chunks, last = server.openai.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (expected.prompt_tokens, 16)
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_several_choices_differ_and_repeat_with_their_seed(server, names):
    asked = {"model": names.text, "messages": [user("Hi")], "max_tokens": 9, "n": 3, "seed": 1}
    texts = [x.message.content for x in server.openai.chat.completions.create(**asked).choices]
    streamed = [""] * 3
    for chunk in server.openai.chat.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts and len(set(texts)) == 3


def test_completions_take_text_ids_and_lists_of_them(server, names, host):
    first, second = (host.generate(text).text for text in ("ab", "c"))
    create = server.openai.completions.create
    listed = create(model=names.text, prompt=[[97, 98], [99]], **GREEDY)
    assert [x.text for x in listed.choices] == [first, second] and listed.usage.prompt_tokens == 3
    assert (
        create(model=names.text, prompt="ab", echo=True, **GREEDY).choices[0].text == f"ab{first}"
    )
    scored = create(model=names.text, prompt="ab", logprobs=1, **GREEDY).choices[0].logprobs
    assert ("".join(scored.tokens), scored.text_offset) == (first, list(range(16)))
    # The package's own type has no place for the null finish_reason of an unfinished chunk.
    lax = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = lax.completions.create(model=names.text, prompt="ab", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == first
    with pytest.raises(openai.BadRequestError, match="suffix"):
        create(model=names.text, prompt="ab", suffix="c")


def test_an_echo_with_logprobs_scores_the_prompt(server, names, host):
    expected = host.generate("abc", prompt_logprobs=1).prompt_logprobs
    for prompt in ("abc", [97, 98, 99]):
        body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
        _, done = server.ask("/v1/completions", body)
        first, *rest = done["choices"][0]["logprobs"]["token_logprobs"]
        assert (first, done["usage"]["completion_tokens"]) == (None, 0)
        assert rest == pytest.approx([entry["logprob"] for entry in expected[1:]], abs=1e-4)


def test_a_completion_keeps_the_markers_that_a_chat_parses(server, names):
    closes = {"logit_bias": {THINK_END: 100}, "max_tokens": 2}
    done = server.openai.completions.create(model=names.text, prompt="<think>", **closes)
    assert done.choices[0].text == "</think></think>"


def test_a_schema_holds_the_reply_in_each_api(server, names):
    asked = {"model": names.text, "messages": [user("Well?")]}
    chat = server.openai.chat.completions.parse(**asked, response_format=Answer)
    response = server.openai.responses.parse(model=names.text, input="Well?", text_format=Answer)
    format_ = {"type": "json_schema", "schema": Answer.model_json_schema()}
    message = server.anthropic.messages.create(
        **asked, max_tokens=99, output_config={"format": format_}
    )
    assert chat.choices[0].message.parsed == response.output_parsed == Answer(word="yes")
    assert Answer.model_validate_json(message.content[0].text) == Answer(word="yes")


# Each of these plays two turns of an agent as that API's users do: the reply goes back as it came.
BRIEF = {"max_reasoning_tokens": 5, **GREEDY}


def chat_turns(server, model):
    asked = {
        "model": model,
        "tools": [{"type": "function", "function": FUNCTION}],
        "extra_body": BRIEF,
    }
    history = [user("Chat weather?")]
    with server.openai.chat.completions.stream(
        **asked,
        messages=history,
        tool_choice="required",
        parallel_tool_calls=False,
        stream_options={"include_usage": True},
    ) as stream:
        pieces = [
            x.arguments_delta for x in stream if x.type == "tool_calls.function.arguments.delta"
        ]
        first = stream.get_final_completion()
    reply = first.choices[0].message
    (call,) = reply.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    history += [reply, {"role": "tool", "tool_call_id": call.id, "content": "Sleet."}]
    second = server.openai.chat.completions.create(**asked, messages=history, max_tokens=9)
    assert second.usage.completion_tokens_details.reasoning_tokens == 5
    reused = second.usage.prompt_tokens_details.cached_tokens
    return reply.reasoning_content, pieces, first.usage.total_tokens, reused


def responses_turns(server, model):
    asked = {"model": model, "tools": [{"type": "function", **FUNCTION}], "extra_body": BRIEF}
    history = [user("Responses weather?")]
    choice = {"type": "function", "name": "weather"}
    with server.openai.responses.stream(**asked, input=history, tool_choice=choice) as stream:
        events = list(stream)
        first = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [x.delta for x in events if x.type == "response.function_call_arguments.delta"]
    thought, call = first.output
    assert (call.name, call.arguments, first.status) == ("weather", "".join(pieces), "completed")
    # As LangChain keeps a streamed item.
    kept = thought.model_copy(update={"content": []})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet."}
    second = server.openai.responses.create(
        **asked, input=[*history, kept, call, result], max_output_tokens=9
    )
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    reused = second.usage.input_tokens_details.cached_tokens
    return thought.content[0].text, pieces, first.usage.total_tokens, reused


def anthropic_turns(server, model):
    tool = {"name": "weather", "description": "The weather.", "input_schema": SCHEMA}
    asked, mark = {"model": model, "extra_body": BRIEF}, {"cache_control": {"type": "ephemeral"}}

    def briefing(nonce):
        header = f"x-anthropic-billing-header: cc_version=2.1.{nonce}; cch={nonce};"
        return [{"type": "text", "text": header}, {"type": "text", "text": "Be odd."}]

    with server.anthropic.messages.stream(
        **asked,
        max_tokens=200,
        system=briefing(1),
        tools=[tool | mark],
        messages=[user([{"type": "text", "text": "Anthropic weather?"} | mark])],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    ) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        first = stream.get_final_message()
    thought, call = first.content
    assert (first.stop_reason, call.input in ARGUMENTS, bool(thought.signature)) == (
        "tool_use",
        True,
        True,
    )
    found = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [found]}
    history = [user("Anthropic weather?"), assistant(first.content), user([result | mark])]
    second = server.anthropic.messages.create(
        **asked, max_tokens=9, system=briefing(2), tools=[tool], messages=history
    )
    usage = first.usage
    total = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    return thought.thinking, pieces, total, second.usage.cache_read_input_tokens


@pytest.mark.parametrize("turns", [chat_turns, responses_turns, anthropic_turns])
def test_thinking_and_a_streamed_call_go_back_as_history_and_are_reused(server, names, turns):
    thought, pieces, first_turn, reused = turns(server, names.thinks)
    assert len(thought.strip()) > 2
    assert json.loads("".join(pieces)) in ARGUMENTS and len(list(filter(None, pieces))) > 1
    # The reuse reaches past the prompt and the thinking, into the call.
    assert reused > first_turn - len("".join(pieces).encode()) - 40


def test_responses_takes_namespaces_and_custom_tools(server, names):
    tools = [
        {
            "type": "namespace",
            "name": "sky",
            "description": "",
            "tools": [{"type": "function", **FUNCTION}],
        },
        {"type": "custom", "name": "patch"},
    ]
    asked = {"model": names.text, "tools": tools, "parallel_tool_calls": False, **GREEDY}
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    (call,) = server.openai.responses.create(**asked, input="Hi", tool_choice=choice).output
    assert (call.namespace, call.name, json.loads(call.arguments) in ARGUMENTS) == (
        "sky",
        "weather",
        True,
    )
    closes_at_once = {"logit_bias": {ord('"'): 100, ord("}"): 50}}
    (patch,) = server.openai.responses.create(
        **asked,
        input="Hi",
        tool_choice={"type": "custom", "name": "patch"},
        extra_body=closes_at_once,
    ).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "")


def test_a_message_may_be_prefilled_stopped_and_counted(server, names, host):
    whole = host.chat([system("Be odd."), user("Hi")], primer="It is").text.removeprefix("It is")
    asked = {"model": names.text, "system": "Be odd.", "messages": [user("Hi"), assistant("It is")]}
    create = server.anthropic.messages.create
    message = create(**asked, max_tokens=16, extra_body=GREEDY)
    assert (message.content[0].text, message.stop_reason) == (whole, "max_tokens")
    stop = whole[8:12]
    stopped = create(**asked, max_tokens=16, stop_sequences=["never", stop], extra_body=GREEDY)
    assert stopped.content[0].text == whole[:8]
    tokens = host.ask("tokenize", messages=[system("Be odd."), *asked["messages"]]).result
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == tokens["token_count"]


def test_a_message_names_the_sequence_that_stopped_it(server, names, host):
    stop = host.chat("Hi").text[8:12]
    asked = {"model": names.text, "messages": [user("Hi")], "max_tokens": 16, "extra_body": GREEDY}
    stopped = server.anthropic.messages.create(**asked, stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_an_image_gives_the_same_reply_in_each_api(server, names, tmp_path):
    def replies(seed):
        data = base64.b64encode(Path(picture(tmp_path, seed)).read_bytes()).decode()
        url, asked = f"data:image/png;base64,{data}", {"model": names.sees, "extra_body": GREEDY}
        source = {"type": "base64", "media_type": "image/png", "data": data}
        chat = server.openai.chat.completions.create(
            **asked,
            max_tokens=9,
            messages=[user([{"type": "image_url", "image_url": {"url": url}}])],
        )
        response = server.openai.responses.create(
            **asked, max_output_tokens=9, input=[user([{"type": "input_image", "image_url": url}])]
        )
        message = server.anthropic.messages.create(
            **asked, max_tokens=9, messages=[user([{"type": "image", "source": source}])]
        )
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    first, second = replies(1), replies(2)
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_each_apis_own_class_and_words(server, names, stream):
    long = {"model": names.text, "messages": [user("x" * 5000)], "max_tokens": 1, "stream": stream}
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(**long)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095"):
        server.anthropic.messages.create(**long)
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.messages.create(**long | {"model": "gpt2"})
    anthropic.types.ErrorResponse.model_validate(caught.value.body)
    with pytest.raises(openai.BadRequestError, match="keeps nothing"):
        server.openai.responses.create(input="Hi", previous_response_id="resp_1", stream=stream)
    with pytest.raises(openai.BadRequestError, match="web_search"):
        server.openai.responses.create(input="Hi", tools=[{"type": "web_search"}], stream=stream)


def test_a_model_that_is_no_encoder_says_so(server, names):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.embeddings.create(model=names.text, input="a")
    assert caught.value.code == "unsupported"
    with pytest.raises(openai.BadRequestError, match="send text"):
        server.openai.embeddings.create(model=names.text, input=[[1, 2]])
    status, body = server.ask("/v1/rerank", {"query": "q", "documents": ["a"]})
    assert (status, body["error"]["code"]) == (400, "unsupported")


def test_real_encoders_answer_as_they_do_through_the_python_client():
    texts = ["Bake the loaf for an hour.", "Paris is the capital of France.", "Cats sleep a lot."]
    query = "What is the capital of France?"
    with load(EMBEDDER) as embedder, load(RERANKER) as reranker:
        expected, ranked = embedder.embed(texts), reranker.rerank(query, texts)
    with Server(EMBEDDER, RERANKER) as server:
        floats = server.openai.embeddings.create(
            model=EMBEDDER, input=texts, encoding_format="float"
        )
        # The package asks for base64 by default, which its own types have no place for.
        lax = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
        for answer in (floats, lax.embeddings.create(model=EMBEDDER, input=texts)):
            assert answer.usage.prompt_tokens == expected.prompt_tokens
            for each, vector in zip(answer.data, expected.embeddings, strict=True):
                assert each.embedding == pytest.approx(vector, abs=1e-3)
        documents = [texts[0], {"text": texts[1]}, texts[2]]
        asked = {"model": RERANKER, "query": query, "documents": documents}
        _, answer = server.ask("/v1/rerank", asked | {"top_n": 1, "return_documents": True})
        score = pytest.approx(ranked.scores[1], abs=1e-2)
        assert answer["results"] == [
            {"index": 1, "relevance_score": score, "document": {"text": texts[1]}}
        ]
        status, refusal = server.ask("/v1/chat/completions", {"messages": [user("Hi")]})
        assert (status, refusal["error"]["code"]) == (400, "unsupported")
