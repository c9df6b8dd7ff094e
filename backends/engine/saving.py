"""Ends a job that computes a prompt for a host's cache file."""

from dataclasses import replace

from mlx_driver.backends.engine.job import Job, Target
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.prefix_cache.host_files import HostFiles
from mlx_driver.backends.prefix_cache.prefix import Prefix
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Error, Event, Result, error_event
from mlx_driver.utils.protocol.requests import Options
from mlx_driver.utils.protocol.results import CachePrefillResult


class _Unasked:
    """The reply to a job that no host waits for."""

    tagged = cancelled = False

    def send(self, event: Event) -> None:
        if isinstance(event, Error):
            log.note(event.error)

    def blocked(self) -> bool:
        return False


def save(task: Task, prefix: Prefix, files: HostFiles) -> None:
    """The reply waits for the file, and the engine does not."""
    target, reply = task.job.target, task.job.reply
    assert target
    result = CachePrefillResult(
        target.path, len(prefix.keys), task.cached_tokens, target.offsets, target.hashes
    )

    def done(error: DriverError | None) -> None:
        reply.send(error_event(error) if error else Result(result))

    base = task.job.source.path if task.job.source else None
    files.write(target.path, prefix, target.offsets, target.hashes, done, base, target.replaces)


def repair_job(job: Job, length: int, target: Target) -> Job:
    """Rewrites an unusable file from a prompt that starts with what the file was meant to hold."""
    return replace(
        job,
        prompt=job.prompt[:length],
        marks=[mark for mark in job.marks if mark < length],
        reply=_Unasked(),
        options=Options(),
        constraint=None,
        source=None,
        target=target,
    )
