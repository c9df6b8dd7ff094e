"""Prompts and their cold replies, saved to be compared with after an upgrade."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from mlx_driver.commands.verify.agreement import compare
from mlx_driver.commands.verify.outcome import Failure, require
from mlx_driver.commands.verify.provenance import Provenance
from mlx_driver.commands.verify.replies import Reply
from mlx_driver.commands.verify.runs import Runs, greedy
from mlx_driver.commands.verify.subject import Subject, turns
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason


class Exchange(msgspec.Struct):
    prompt: str
    prompt_ids: list[int]
    reply: Reply


class Recording(msgspec.Struct):
    format: Literal[1]
    made_with: Provenance
    exchanges: Annotated[list[Exchange], msgspec.Meta(min_length=1)]


def _ids(subject: Subject, prompt: str) -> list[int]:
    return subject.tokenize(text=subject.render(turns(prompt)) if subject.chats else prompt)


def read(path: Path) -> Recording:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Recording)
    except (OSError, ValueError) as error:
        raise DriverError(f"--replay {path}: {reason(error)}") from None


def record(path: Path, subject: Subject, runs: Runs, made: Provenance) -> str:
    pairs = zip(runs.prompts, runs.baseline, strict=True)
    exchanges = [Exchange(prompt, _ids(subject, prompt), reply) for prompt, reply in pairs]
    try:
        path.write_bytes(msgspec.json.encode(Recording(1, made, exchanges)) + b"\n")
    except OSError as error:
        raise Failure(f"cannot write {path}: {reason(error)}") from None
    return f"{len(exchanges)} replies saved in {path}"


def replay(recording: Recording, subject: Subject, now: Provenance, tolerance: float) -> str:
    since = f"changed since: {', '.join(now.changes(recording.made_with)) or 'nothing'}"
    try:
        replies = []
        for number, each in enumerate(recording.exchanges, 1):
            require(_ids(subject, each.prompt) == each.prompt_ids, f"prompt {number} has other ids")
            replies.append(subject.driver.reply(greedy(subject, each.prompt)))
        recorded = [each.reply for each in recording.exchanges]
        return f"{compare(recorded, replies, tolerance)}; {since}"
    except Failure as failure:
        raise Failure(f"{failure}; {since}") from None
