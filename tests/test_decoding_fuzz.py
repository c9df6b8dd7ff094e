"""Well-framed requests of any shape get one ending that is no internal error, and harm no other."""

import functools
import json

import msgspec.inspect as types
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_driver.stdio.framing import Framer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol import decoding
from mlx_driver.utils.protocol.requests import METHODS
from tests.host import Host

WORDS = ["", "\0", "\x1e", "\ud83d", "<|im_end|>", "<tool_call>", "<think>", "{", "(", "a", "1"]
KEYS = ["type", "function", "name", "parameters", "properties", "required", "items", "enum"]
KEYS += ["$ref", "anyOf", "pattern", "minimum", "object", "string", "array", "#", "messages"]
# No text holds a slash, so every path is inside the driver's working folder.
texts = st.sampled_from(WORDS + KEYS) | st.text(st.characters(exclude_characters="/~"), max_size=8)
integers = st.integers(-1, 4) | st.sampled_from([64, 65, 2**31, 2**63, 2**64, -(2**63), 10**30])
floats = st.sampled_from([0, 1e-320, 1e-5, 0.5, 1, 2, 100, 1e308]) | st.floats(-3, 3)
anything = st.recursive(
    st.none() | st.booleans() | integers | floats | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def shaped(kind, wild):
    """Values of a declared type, extreme ones included. With `wild`, any part may be anything."""
    match kind:
        case types.StructType():
            fields = {True: {}, False: {}}
            for field in kind.fields:
                fields[field.required][field.encode_name] = shaped(field.type, wild)
            if kind.tag:
                fields[True][kind.tag_field] = st.just(kind.tag)
            values = st.fixed_dictionaries(fields[True], optional=fields[False])
        case types.UnionType():
            values = st.one_of([shaped(each, wild) for each in kind.types])
        case types.ListType():
            values = st.lists(
                shaped(kind.item_type, wild), min_size=kind.min_length or 0, max_size=3
            )
        case types.DictType():
            keys = shaped(kind.key_type, False).map(str)
            values = st.dictionaries(keys, shaped(kind.value_type, wild), max_size=3)
        case types.IntType() | types.FloatType():
            low, high = -(10**400) if kind.ge is None else kind.ge, kind.le or 10**400
            numbers = integers if isinstance(kind, types.IntType) else floats
            values = numbers.map(lambda number: min(max(number, low), high))
        case types.LiteralType():
            values = st.sampled_from(kind.values)
        case _:
            simple = {
                types.StrType: texts,
                types.BoolType: st.booleans(),
                types.NoneType: st.none(),
            }
            return simple.get(type(kind), anything)
    return st.integers(0, 11).flatmap(lambda n: anything if n == 11 else values) if wild else values


@functools.cache
def requests(wild):
    kinds = [types.type_info(kind) for kind in METHODS.values() if "options" in dir(kind)]
    values = st.one_of([shaped(kind, wild) for kind in kinds])
    return values.filter(lambda value: isinstance(value, dict))


@given(requests(wild=True))
def test_the_decoder_gives_a_request_or_one_line_that_can_be_sent(request_):
    (frame,) = Framer().feed(json.dumps(request_).encode() + b"\n")
    try:
        assert type(decoding.decode(frame.value)) is METHODS[request_["method"]]
    except DriverError as error:
        assert (error.code, b"\n" in str(error).encode()) == ("invalid_request", False)


@pytest.fixture(scope="module")
def host(tiny, tmp_path_factory):
    with Host(tiny("llama", layers=2, context=192), cwd=tmp_path_factory.mktemp("cwd")) as host:
        yield host


@pytest.fixture(scope="module")
def usual(host):
    return host.chat("a", max_tokens=2).text


@pytest.mark.parametrize("wild", [False, True], ids=["well typed", "ill typed"])
@given(data=st.data())
def test_any_request_gets_one_ending_and_spares_the_next(host, usual, wild, data):
    request = data.draw(requests(wild)) | {"id": "fuzz"}
    if data.draw(st.integers(0, 9)) < 9:  # A text model refuses images before all else.
        request.pop("images", None)
    host.write(request)
    ending = host.until("fuzz")[-1]
    assert ending.get("code") != "internal", ending
    assert host.chat("a", max_tokens=2).text == usual
    host.write({"id": "fuzz", "method": "stats"})
    assert "queue" in host.answer("fuzz").result, "a second ending"
