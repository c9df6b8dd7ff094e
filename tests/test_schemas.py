"""Constrained replies through the real driver."""

import json
import re
import shutil

import jsonschema
import pytest

from tests.conftest import SMOL
from tests.dialects import json_format
from tests.host import chat, user
from tests.schemas import SCHEMAS, record

PERSON = record(
    {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
    }
)


@pytest.fixture
def host(driver, tiny):
    return driver(tiny("llama"))


@pytest.fixture(scope="module")
def thinker(driver, tiny, tmp_path_factory):
    """A driver whose template opens a thinking block."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("thinker") / "model")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace(r"assistant\n", r"assistant\n<think>\n"))
    return driver(folder)


def test_every_reply_that_finishes_validates_at_temperature_1(host):
    requests = [
        chat("Go.", temperature=1, seed=seed, max_tokens=300, response_format=json_format(schema))
        for seed, schema in enumerate(SCHEMAS)
    ]
    answers = zip(SCHEMAS, host.together(requests), strict=True)
    finished = [(schema, each.text) for schema, each in answers if each.finish_reason == "stop"]
    assert len(finished) >= 200
    for schema, text in finished:
        jsonschema.validators.validator_for(schema)(schema).validate(json.loads(text))


def test_a_weak_model_at_temperature_2_writes_no_endless_whitespace(host):
    spaces = {str(ord(character)): 100 for character in " \n\t"}
    schema = record({"a": {"type": "boolean"}, "b": record({"c": {"enum": [1, 2]}})})
    options = {"temperature": 2, "seed": 1, "max_tokens": 40, "logit_bias": spaces}
    answer = host.chat("Go.", response_format=json_format(schema), **options)
    assert re.fullmatch(r'\{"a": (true|false), "b": \{"c": [12]\}\}', answer.text)


def test_forced_tokens_cost_no_decode_step(host):
    schema = record({"a long key to force": {"type": "boolean"}, "another": {"type": "boolean"}})
    answer = host.chat("Go.", max_tokens=99, speculate=False, response_format=json_format(schema))
    assert answer.generation_tokens == len(answer.text) > 40
    assert answer.decode_steps <= 2


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (99, "stop")])
def test_a_wholly_forced_reply_keeps_to_max_tokens(host, limit, reason):
    prompt, forced = "<think></think>", {"type": "regex", "pattern": "forced"}
    answer = host.generate(prompt, max_tokens=limit, response_format=forced)
    assert (answer.text, answer.finish_reason) == ("forced"[:limit], reason)


def test_a_template_that_opens_think_gives_the_json_as_text(thinker):
    options = {"max_tokens": 99, "max_reasoning_tokens": 5, "response_format": json_format(PERSON)}
    answer = thinker.chat("Go.", **options)
    assert len("".join(event["text"] for event in answer.of_type("reasoning"))) == 5
    jsonschema.validate(json.loads(answer.text), PERSON)

    thinker.write(chat("Go.", **options))
    assert thinker.stream()[0][5:] == "</think>\n\n" + answer.text


def test_a_model_cannot_stop_before_it_has_answered(thinker):
    options = {"logit_bias": {"258": 100, "260": 50}, "response_format": json_format(PERSON)}
    jsonschema.validate(json.loads(thinker.chat("Go.", max_tokens=99, **options).text), PERSON)


def test_a_long_primer_inside_the_thinking_block_is_reasoning(thinker):
    primer = "hm " * 100
    answer = thinker.generate(f"<think>{primer}", {"primer": primer}, max_reasoning_tokens=2)
    reasoning = "".join(event["text"] for event in answer.of_type("reasoning"))
    assert reasoning[:-2] == primer
    assert answer.text


def test_a_primer_is_part_of_the_answer(host):
    fields = {"primer": '{"name":"Ada'}
    answer = host.chat("Go.", fields, max_tokens=99, response_format=json_format(PERSON))
    assert json.loads(answer.text)["name"].startswith("Ada")


def test_every_beam_validates(host):
    answer = host.chat("Go.", max_tokens=99, num_beams=4, n=3, response_format=json_format(PERSON))
    assert len({candidate["text"] for candidate in answer.candidates}) == 3
    for candidate in answer.candidates:
        jsonschema.validate(json.loads(candidate["text"]), PERSON)


def test_an_unsupported_schema_is_an_error_before_any_text(host):
    options = {"response_format": json_format({"items": {"$ref": "other.json"}})}
    error = host.plain("chat", messages=[user("Go.")], primer="[", options=options)
    assert error["code"] == "unsupported"
    assert "#/items/$ref" in error["error"]
    assert host.chat("Go.").finish_reason == "length"


def test_an_answer_that_fails_its_final_check_is_an_error(host):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "maxItems": 2}
    options = {"response_format": json_format(schema)}
    assert host.chat("Go.", {"primer": "[1, 2]"}, **options).text == "[1, 2]"
    answer = host.chat("Go.", {"primer": "[1, 1]"}, **options)
    assert answer.code == "invalid_output"
    assert "uniqueItems" in answer.error


def test_a_long_chain_of_references_does_not_end_the_driver(host):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"20000": {"type": "null"}}}
    assert host.chat("Go.", response_format=json_format(schema)).text == "null"


def test_a_real_model_extracts_under_a_schema(driver):
    question = "Extract as JSON: Maria Lopez is 34 years old."
    answer = driver(SMOL).chat(question, max_tokens=40, response_format=json_format(PERSON))
    assert json.loads(answer.text) == {"name": "Maria Lopez", "age": 34}
    assert answer.decode_steps < answer.generation_tokens - 4
