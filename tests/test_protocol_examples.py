"""protocol.md says what the driver does."""

import re
from pathlib import Path

from mlx_driver.utils.protocol.events import Meta
from mlx_driver.utils.protocol.requests import METHODS, Options
from tests.conftest import SMOL
from tests.host import Host

REFERENCE = (Path(__file__).parent.parent / "protocol.md").read_text(encoding="utf-8")


def test_every_example_gets_the_reply_shown():
    lines = "".join(re.findall(r"```protocol\n(.*?)```", REFERENCE, re.DOTALL)).splitlines()
    assert len(lines) > 15
    with Host(SMOL) as host:
        for line in lines:
            if line.startswith("> "):
                host.write(line[2:].encode() + b"\n")
                continue
            pattern = ".*".join(map(re.escape, line[2:].replace("␞", "\x1e").split("…")))
            reply = host.frame() + "␀"
            assert re.fullmatch(pattern, reply, re.DOTALL), (line, reply)


def test_every_method_field_and_option_is_described():
    structs = (Options, Meta, *METHODS.values())
    names = {*METHODS, *(name for struct in structs for name in struct.__struct_encode_fields__)}
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []
