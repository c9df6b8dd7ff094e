"""Rules for the members of an object, a call or a set: each at most once, and some required."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_driver.backends.grammar.lark import Lark, either

# A rule's parameter has a bit for each member that has been written, and can count this many.
TRACKED = 63


class Members(NamedTuple):
    # Each member's expression, and whether it is required.
    listed: Sequence[tuple[str, bool]]
    # Members that may come any number of times.
    others: Sequence[str]
    separator: str
    closer: str
    least: int = 0
    most: float = math.inf


def repeated(item: str, separator: str, least: int, most: float) -> str:
    """From `least`, but at least one, to `most` items."""
    if most <= 1:
        return item
    return (
        f"{item} ({separator} {item}){{{max(least - 1, 0)},{'' if most == math.inf else most - 1}}}"
    )


def members_rule(lark: Lark, members: Members, *, any_order: bool) -> str:
    """The members and their closer."""
    required = sum(needed for _, needed in members.listed)
    optional = len(members.listed) - required
    counted = optional and (members.least > required or members.most < math.inf)
    if members.listed and (any_order or counted) and required <= TRACKED:
        return _in_any_order(lark, members)
    return _in_order(lark, members, required)


def _in_order(lark: Lark, members: Members, required: int) -> str:
    """Built from the last member back. `start` begins with a member, and is "" if none is left."""
    separator, closer = members.separator, members.closer
    lacking, room = members.least - required, members.most - required
    start, may_close = "", True
    if members.others and room > 0:
        others = repeated(lark.rule(either(list(members.others))), separator, lacking, room)
        start, may_close = lark.rule(f"{others} {closer}"), lacking <= 0
    for member, needed in reversed(members.listed):
        after = either([f"{separator} {start}"] * bool(start) + [closer] * may_close)
        start = lark.rule(either([f"{member} {after}"] + [start] * (bool(start) and not needed)))
        may_close &= not needed
    return either([start] * bool(start) + [closer] * may_close)


def _in_any_order(lark: Lark, members: Members) -> str:
    """The required members have the lowest bits. Optional ones past the last bit may repeat."""
    ordered = sorted(members.listed, key=lambda member: not member[1])
    tracked = [member for member, _ in ordered[:TRACKED]]
    untracked = [*(member for member, _ in ordered[TRACKED:]), *members.others]
    required, size = sum(needed for _, needed in ordered), len(tracked)
    optional = f"[{required}:{size}]"
    lacking, room = members.least - required, min(members.most, size) - required
    untracked = untracked if members.most > required else []

    whole = f"is_ones([0:{required}])" if required else "true"
    enough = whole
    if lacking > 0 and not untracked:
        enough = f"and({whole}, bit_count_ge({optional}, {lacking}))"
    has_room = f"bit_count_lt({optional}, {room})" if room > 0 else "not(true)"
    goes_on = "true" if untracked else f"or(not({whole}), {has_room})"

    pick, rest = lark.name(), lark.name()
    picks = [
        f"{member} {rest}::set_bit({bit}) %if "
        + (f"bit_clear({bit})" if bit < required else f"and(bit_clear({bit}), {has_room})")
        for bit, member in enumerate(tracked)
    ]
    if untracked:
        picks.append(f"{lark.rule(' | '.join(untracked))} {rest}::_")
    lark.define(f"{pick}::_", "\n | ".join(picks))
    ways = (f"{members.closer} %if {enough}", f"{members.separator} {pick}::_ %if {goes_on}")
    lark.define(f"{rest}::_", "\n | ".join(ways))
    may_be_empty = not required and lacking <= 0
    return either([f"{pick}::0x0"] * (members.most > 0) + [members.closer] * may_be_empty)
