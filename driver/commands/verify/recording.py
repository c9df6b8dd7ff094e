"""Prompts and their cold replies, saved to be compared with after an upgrade."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from mlx_driver.commands.verify.agreement import compare
from mlx_driver.commands.verify.encoder import Encoder, Rows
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


class Recording(msgspec.Struct, omit_defaults=True):
    format: Literal[1]
    made_with: Provenance
    exchanges: list[Exchange] = []
    rows: Rows = []  # An encoder's results, in place of exchanges.

    def __post_init__(self) -> None:
        if not (self.exchanges or self.rows):
            raise ValueError("it holds no exchanges")


def _ids(subject: Subject, prompt: str) -> list[int]:
    return subject.tokenize(text=subject.render(turns(prompt)) if subject.chats else prompt)


def read(path: Path) -> Recording:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Recording)
    except (OSError, ValueError) as error:
        raise DriverError(f"--replay {path}: {reason(error)}") from None


def _save(path: Path, recording: Recording) -> str:
    try:
        path.write_bytes(msgspec.json.encode(recording) + b"\n")
    except OSError as error:
        raise Failure(f"cannot write {path}: {reason(error)}") from None
    return f"{len(recording.exchanges or recording.rows)} replies saved in {path}"


def record(path: Path, subject: Subject, runs: Runs, made: Provenance) -> str:
    pairs = zip(runs.prompts, runs.baseline, strict=True)
    exchanges = [Exchange(prompt, _ids(subject, prompt), reply) for prompt, reply in pairs]
    return _save(path, Recording(1, made, exchanges))


def record_rows(path: Path, encoder: Encoder, made: Provenance) -> str:
    return _save(path, Recording(1, made, rows=encoder.baseline))


def _with_changes(recording: Recording, now: Provenance, check: Callable[[], str]) -> str:
    since = f"changed since: {', '.join(now.changes(recording.made_with)) or 'nothing'}"
    try:
        return f"{check()}; {since}"
    except Failure as failure:
        raise Failure(f"{failure}; {since}") from None


def replay(recording: Recording, subject: Subject, now: Provenance, tolerance: float) -> str:
    def again() -> str:
        require(recording.exchanges, "it is a recording of an encoder")
        replies = []
        for number, each in enumerate(recording.exchanges, 1):
            require(_ids(subject, each.prompt) == each.prompt_ids, f"prompt {number} has other ids")
            replies.append(subject.driver.reply(greedy(subject, each.prompt)))
        return compare([each.reply for each in recording.exchanges], replies, tolerance)

    return _with_changes(recording, now, again)


def replay_rows(recording: Recording, encoder: Encoder, now: Provenance) -> str:
    require(recording.rows, "it is a recording of a language model")
    return _with_changes(recording, now, lambda: encoder.compare(recording.rows, encoder.baseline))
