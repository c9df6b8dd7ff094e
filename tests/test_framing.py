import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_driver.stdio.framing import Framer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS

GOOD = {"method": "ready"}
LINE = json.dumps(GOOD).encode() + b"\n"

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
objects = st.dictionaries(st.text(), values, min_size=1, max_size=4)


def frames(*pieces):
    framer = Framer()
    found = [frame for piece in pieces for frame in framer.feed(piece)] + list(framer.close())
    return [str(frame) if isinstance(frame, DriverError) else frame.value for frame in found]


def pieces(data, cuts):
    cuts = sorted(cut % (len(data) + 1) for cut in cuts)
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@given(
    st.lists(objects, max_size=4),
    st.sampled_from([None, 0, 2, "\t"]),
    st.sampled_from(["\n", "\r\n", "\r", "\0", "\n\n \n"]),
    st.sampled_from(["", "\ufeff"]),
    st.booleans(),
    st.lists(st.integers(0)),
)
def test_requests_survive_any_layout_and_any_split(requests, indent, end, bom, ascii_only, cuts):
    texts = [json.dumps(each, indent=indent, ensure_ascii=ascii_only) for each in requests]
    text = bom + end.join(each.replace("\n", end if "\r" in end else "\n") for each in texts)
    assert frames(*pieces(text.encode(), cuts)) == requests


@given(objects, st.sampled_from([None, 2]), st.integers(0), st.sampled_from([None, 2]))
def test_a_request_cut_anywhere_is_one_error_and_spares_the_next(broken, indent, cut, next_indent):
    data = json.dumps(broken, indent=indent, ensure_ascii=False).encode()
    data = data[: 1 + cut % (len(data) - 1)]
    error, after = frames(data + b"\n" + json.dumps(GOOD, indent=next_indent).encode() + b"\n")
    assert (isinstance(error, str), after) == (True, GOOD)


@given(st.binary() | st.text('{}[]",:\\ \n\0a1').map(str.encode), st.lists(st.integers(0)))
def test_no_bytes_swallow_the_next_request(junk, cuts):
    assert frames(*pieces(junk + b"\n" + LINE, cuts))[-1] == GOOD


def test_a_line_that_nothing_can_mend_is_refused_at_once():
    (error,) = Framer().feed(b'{"method": "chat", oops\n')
    assert "invalid JSON" in str(error)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{\n  "method": "chat",\n  oops,\n  "a": [\n    1\n  ]\n}', "invalid JSON"),
        (b'{"a": "two\nlines", "b": [1]}', "inside a string"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b'{"a": NaN}', "invalid JSON"),
        ((json.dumps(GOOD) + "\r\n").encode("utf-16"), "UTF-16"),
        ('{"a": "日本語 “é”"}\r\n{\r\n"b": 1}'.encode("utf-16"), "UTF-16"),
        ('\ufeff{"a": "Привет, мир"}\n'.encode("utf-16-be"), "UTF-16"),
        (b"[" * 100_000, "nesting"),
        (b'{"a": "' + b"x" * LIMITS.request_bytes + b'xx"}', "request_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_error_names_the_cause(data, cause):
    error, after = frames(*pieces(data + b"\n" + LINE, range(0, len(data), 1 << 18)))
    assert (cause in error, after) == (True, GOOD)


def test_lone_surrogates_become_replacement_characters():
    data = rb'{"a": "cut \ud83d", "b": "\ud83d\ude00\ude00", "c": "\\ud83d"}'
    assert frames(data) == [{"a": "cut \ufffd", "b": "😀\ufffd", "c": "\\ud83d"}]
