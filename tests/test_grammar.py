"""What a constraint allows and forces, checked without a model."""

import json
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS
from tests.dialects import EOS_IDS, NO_TOOLS, json_format, model, parse, subject
from tests.schemas import SCHEMAS, Owner, record
from tests.tiny_models import _tokenizer

FLAG = json_format(record({"ok": {"type": "boolean"}}))
NO_THINKING = "<think></think>"
TINY = model("tagged json")


def allowed(constraint):
    return set(np.flatnonzero(constraint.allowed()).tolist())


def follow(constraint, tokens):
    """Consume `tokens`, each of which the mask must allow."""
    for token in tokens:
        mask = constraint.allowed()
        assert mask is None or mask[token]
        constraint.consume(token)


def answers(response_format, count=5, primer="", tiny=TINY):
    plan = tiny.plan(prompt=NO_THINKING, primer=primer, response_format=response_format)
    walks = [tiny.walk(plan.constraint, seed) for seed in range(count)]
    finished = [tokens for tokens in walks if tokens is not None]
    assert finished
    assert not any(
        token in tiny.prompter.controls.values() for tokens in finished for token in tokens
    )
    return [primer + tiny.decode(tokens) for tokens in finished]


def test_a_plain_request_has_no_constraint():
    assert TINY.plan(response_format={"type": "text"}).constraint is None


def test_whatever_a_schemas_grammar_allows_validates():
    for schema in SCHEMAS:
        validator = jsonschema.validators.validator_for(schema)(schema)
        for answer in answers(json_format(schema), 3):
            validator.validate(json.loads(answer))


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "regex", "pattern": r"^\d{2}/(a|b)$"}, "[0-9]{2}/[ab]"),
        ({"type": "regex", "pattern": "x|y\nz"}, "x|y\nz"),
        ({"type": "regex", "pattern": ""}, ""),
        ({"type": "regex", "pattern": r"a<\|im_end\|>b"}, r"a<\|im_end\|>b"),
        ({"type": "lark", "grammar": 'start: "<" (start | /[ab]/) ">" // <c>'}, "<+[ab]>+"),
        ({"type": "lark", "grammar": "start: A\nA: ~/[ -~]*/ & /.{1,3}/"}, ".{1,3}"),
        ({"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}, "null"),
    ],
)
def test_answers_match_their_format(response_format, pattern):
    assert all(re.fullmatch(pattern, answer) for answer in answers(response_format))


def test_json_object_is_any_object():
    assert all(isinstance(json.loads(text), dict) for text in answers({"type": "json_object"}))


def test_the_text_between_values_is_forced():
    schema = record({"ok": {"type": "boolean"}, "also": {"const": [1, 2]}})
    constraint = TINY.plan(prompt=NO_THINKING, response_format=json_format(schema)).constraint
    assert TINY.decode(constraint.start()) == '{"ok": '
    assert allowed(constraint) == {ord("t"), ord("f")}
    assert TINY.decode(constraint.advance(ord("t"))) == 'rue, "also": [1, 2]}'
    assert constraint.complete
    assert allowed(constraint) == EOS_IDS


def test_text_that_a_longer_token_could_cover_is_guessed_and_not_forced():
    tokenizer = _tokenizer(vision=False)
    tokenizer.add_tokens(['"b'])
    tiny = subject(NO_TOOLS, tokenizer)
    constraint = tiny.plan(
        response_format=json_format(record({"a": {"type": "string"}}))
    ).constraint
    assert tiny.decode(constraint.start()) == '{"a": '
    assert tiny.decode(constraint.guess()) == '"'


def test_a_token_cannot_close_the_thinking_block_and_go_on():
    tokenizer = _tokenizer(vision=False)
    tokenizer.add_tokens([">x"])
    tiny = subject(NO_TOOLS, tokenizer)
    constraint = tiny.plan(prompt="<think>", response_format=FLAG).constraint
    assert tokenizer.token_to_id(">x") in allowed(constraint)
    follow(constraint, b"</think")
    assert tokenizer.token_to_id(">x") not in allowed(constraint)


def test_every_eos_is_allowed_exactly_when_the_answer_may_end():
    plan = TINY.plan(prompt=NO_THINKING, response_format={"type": "regex", "pattern": "[ab]+"})
    assert allowed(plan.constraint) == {*b"ab"}
    plan.constraint.consume(ord("a"))
    assert allowed(plan.constraint) == {*b"ab", *EOS_IDS}
    assert not plan.constraint.complete


@pytest.mark.parametrize(
    ("draft", "count"),
    [
        ('{"ok": true}', 12),
        ('{"ok": true}<|im_end|>', 13),
        ('{"ok": 1}', 7),
        ("<|im_end|>", 0),
        ("<think>a<|im_end|>", 2),
        ('<think>a</think>\n\n{"no', 7),
    ],
)
def test_viable_counts_a_drafts_valid_start_and_changes_nothing(draft, count):
    constraint = TINY.plan(response_format=FLAG).constraint
    before = allowed(constraint)
    assert constraint.viable(TINY.encode(draft)) == count
    assert allowed(constraint) == before


def test_a_token_that_the_grammar_rejects_is_an_error():
    with pytest.raises(DriverError, match="could not go on"):
        TINY.plan(response_format=FLAG).constraint.advance(ord("x"))


@pytest.mark.parametrize("family", ["tagged json", "harmony", "numbered list"])
@pytest.mark.parametrize("spelled", [False, True])
def test_a_model_may_think_before_a_constrained_answer(family, spelled):
    tiny = model(family)
    block = tiny.dialect.block
    plan = tiny.plan(response_format=FLAG)
    tokens = tiny.encode(block.start + "hm {")
    follow(plan.constraint, tokens)
    assert not allowed(plan.constraint) & EOS_IDS
    closer = list(block.end.encode()) if spelled else tiny.encode(block.end)
    follow(plan.constraint, closer)
    reply = tiny.decode(tokens + closer + tiny.walk(plan.constraint, 0))
    thought, (kind, answer) = parse(plan, *reply)
    assert (thought, kind) == (("reasoning", "hm {"), "text")
    assert answer in ('{"ok": true}', '{"ok": false}')


def test_a_model_whose_template_never_thinks_answers_at_once():
    assert model(None).plan(response_format=FLAG).constraint.start() == list(b'{"ok": ')


def test_a_model_may_skip_thinking():
    assert allowed(TINY.plan(response_format=FLAG).constraint) == {*TINY.encode("{<think>")}


@pytest.mark.parametrize("family", ["tagged json", "harmony"])
@pytest.mark.parametrize("response_format", [None, FLAG])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_closes_the_thinking_block(family, response_format, opened, budget):
    tiny = model(family)
    block = tiny.dialect.block
    prompt, written = (block.start, "") if opened else ("", block.start)
    options = {"max_reasoning_tokens": budget, "response_format": response_format}
    constraint = tiny.plan(prompt=prompt, **options).constraint
    follow(constraint, tiny.encode(written + "a" * budget))
    assert allowed(constraint) == {tiny.encode(block.end)[0]}
    assert tiny.decode(constraint.start()).startswith(block.end + block.gap)


def test_a_budget_alone_leaves_thinking_free():
    assert TINY.plan(prompt="<think>", max_reasoning_tokens=5).constraint.allowed() is None


@pytest.mark.parametrize("primer", ["{", '{"ok": t', '{"ok":', '{\n  "ok" :', '{"ok": true}'])
def test_the_answer_continues_its_primer(primer):
    assert all(json.loads(text).keys() == {"ok"} for text in answers(FLAG, primer=primer))


@pytest.mark.parametrize("primer", ["<think>hm</think>", '<think>hm</think>\n{"', "<think>hm</th"])
def test_a_primer_may_hold_reasoning(primer):
    plan = TINY.plan(primer=primer, response_format=FLAG)
    rest = list(b"ink>") if primer.endswith("th") else []
    follow(plan.constraint, rest)
    thought, (_, answer) = parse(plan, primer, TINY.decode(rest + TINY.walk(plan.constraint, 0)))
    assert thought == ("reasoning", "hm")
    assert answer.startswith('{"ok": ')


def test_a_primer_may_spell_a_control_token_inside_a_string():
    strings = json_format({"type": "string", "maxLength": 12})
    assert all(json.loads(text) for text in answers(strings, primer='"<|im_end|>'))


def test_whitespace_is_bounded_after_any_primer():
    constraint = TINY.plan(primer="{\n", response_format=FLAG).constraint
    assert constraint.viable(list(b" " * 100)) <= 34


def _refused(schema):
    return {"response_format": json_format(schema)}


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        (_refused({"type": "wizard"}), "invalid_request", "wizard"),
        (_refused(False), "invalid_request", "no value"),
        (_refused({"type": "integer", "minimum": 2, "maximum": 1}), "invalid_request", "minimum"),
        (_refused({"$ref": "#/$defs/gone"}), "invalid_request", "gone"),
        (_refused({"$ref": "#"}), "invalid_request", "response_format"),
        (_refused(record({"a": {"$ref": "#"}})), "invalid_request", "does not end"),
        (_refused({"$ref": "https://a.test/s"}), "unsupported", "another document"),
        (_refused({"type": "string", "pattern": "("}), "invalid_request", "#/pattern"),
        (
            _refused({"oneOf": [record({str(n): True}) for n in range(3000)]}),
            "limit_exceeded",
            "schema_branches",
        ),
        (
            {"tools": [{"name": "f", "parameters": record({"a": {"items": {"type": "wizard"}}})}]},
            "invalid_request",
            "the tool 'f': at #/properties/a/items/type",
        ),
        (
            _refused({"properties": dict.fromkeys(map(str, range(1001)), True)}),
            "limit_exceeded",
            "optional",
        ),
        (_refused({"const": "a" * LIMITS.schema_bytes}), "limit_exceeded", "schema_bytes"),
        ({"response_format": {"type": "json_schema"}}, "invalid_request", "needs a schema"),
        ({"response_format": {"type": "regex", "pattern": "("}}, "invalid_request", "unclosed"),
        ({"response_format": {"type": "lark", "grammar": "start: x"}}, "invalid_request", "x"),
        (
            {"response_format": {"type": "lark", "grammar": "start: <[*]>"}},
            "invalid_request",
            "tok",
        ),
        ({"response_format": FLAG, "primer": "Sure"}, "invalid_request", "primer"),
        (
            {"response_format": FLAG, "primer": '{"ok": true}<|im_end|>'},
            "invalid_request",
            "primer",
        ),
        ({"tool_choice": "required"}, "invalid_request", "needs tools"),
        ({"tool_choice": {"function": {"name": "f"}}}, "invalid_request", "not in tools"),
        ({"tools": [{"function": {}}]}, "invalid_request", "no name"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(request_, code, cause):
    with pytest.raises(DriverError, match=re.escape(cause)) as caught:
        TINY.plan(**request_)
    assert caught.value.code == code
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [record({"a": {}}), record({"b": {}})]}, {"a": 1, "b": 2}),
        (record({"a": {}}) | {"anyOf": [record({"b": {}})]}, {"a": 1, "b": 2}),
        (record({"a": {}}, additionalProperties=True), {"a": 1, "b": 2}),
        (record({"title": {}, "format": {"const": {"default": 1}}}), None),
        (Owner.model_json_schema(), {"pet": {"kind": "dog", "name": "Bo"}, "colour": None}),
        (True, [1.5e-9, "é"]),
    ],
)
def test_rewriting_keeps_the_values_that_a_schema_asks_for(schema, value):
    value = value or {"title": 1, "format": {"default": 1}}
    constraint = TINY.plan(response_format=json_format(schema)).constraint
    follow(constraint, [*json.dumps(value, ensure_ascii=False).encode(), min(EOS_IDS)])


def test_a_grammar_is_compiled_once_and_old_ones_are_dropped():
    def grammar(number):
        return TINY.plan(response_format=json_format({"const": number})).constraint._rules.grammar

    first = grammar(0)
    assert grammar(0) is first
    assert all(grammar(number) is not first for number in range(1, 40))
    assert grammar(0) is not first


def test_forced_text_is_exact_under_a_tokenizer_that_rewrites_its_input():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "é", "▁a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(["</s>"])
    tiny = subject(NO_TOOLS, tokenizer, endings=["</s>"])
    for text in ("a a", "a e\u0301 </s>"):
        assert answers({"type": "regex", "pattern": text}, 1, tiny=tiny) == [text]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ({"type": "string", "pattern": "^(?!x)[a-z]+$"}, "ax", "xa"),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, None),
        ({"type": "integer", "multipleOf": 86400, "maximum": 0}, -86400, 86400),
        ({"not": {"minLength": 2}, "x-guidance": {"lenient": True}}, "a", "ab"),
    ],
)
def test_what_a_grammar_cannot_enforce_is_checked_at_the_end(schema, good, bad):
    plan = TINY.plan(prompt=NO_THINKING, response_format=json_format(schema))
    good, bad = json.dumps(good), json.dumps(bad) if bad else '{"a": 1, "a": 2}'
    assert TINY.allows(plan.constraint, good)
    assert parse(plan, good) == [("text", good)]
    assert TINY.allows(plan.constraint, bad)
    with pytest.raises(DriverError, match=r"breaks its schema: at \$") as caught:
        parse(plan, bad)
    assert caught.value.code == "invalid_output"


@pytest.mark.parametrize("depth", range(8))
def test_a_schema_that_applies_itself_for_ever_fails_its_check_at_any_depth_of_the_stack(depth):
    schema = {"type": "null", "if": {"$ref": "#"}}
    plan = TINY.plan(prompt=NO_THINKING, response_format=json_format(schema))

    def deeper(frames):
        return deeper(frames - 1) if frames else parse(plan, "null")

    with pytest.raises(DriverError, match="does not end"):
        deeper(depth)


_FLAGS = record(dict.fromkeys("abc", {"type": "boolean"}), optional="abc")  # noqa: RUF024


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (_FLAGS | {"minProperties": 2}, {"a": True, "c": True}, {"a": True}),
        (_FLAGS | {"maxProperties": 1}, {"b": True}, {"a": True, "b": True}),
        (_FLAGS | {"dependencies": {"a": ["b"]}}, {"c": True}, {"a": True}),
        (
            _FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": True},
            {"a": True, "b": True},
        ),
        (
            _FLAGS | {"if": record({"a": {"const": True}}), "then": {"required": ["b"]}},
            {"a": False},
            {"a": True},
        ),
        ({"not": {"type": "null"}}, 1, None),
        ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [3, 1], [3, 3]),
        ({"type": "integer", "multipleOf": 86400, "minimum": 0, "maximum": 10**9}, 864000, 86401),
        ({"anyOf": [{"const": 1, "enum": [2]}, {"const": 3}]}, 3, 1),
        ({"type": "array", "maxItems": 2**63 - 1}, [1], 1),
        ({"const": 2**63 + 1}, 2**63 + 1, 2**63),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$ref": "a", "$defs": {"x": {"$id": "a", "type": "null"}}}, None, 1),
        ({"properties": dict.fromkeys(map(str, range(1000)), True)}, {"3": 1, "999": 1}, {"x": 1}),
    ],
)
def test_these_rules_are_enforced_token_by_token(schema, good, bad):
    constraint = TINY.plan(prompt=NO_THINKING, response_format=json_format(schema)).constraint
    follow(constraint.copy(), [*json.dumps(good).encode(), min(EOS_IDS)])
    assert not TINY.allows(constraint, json.dumps(bad))
