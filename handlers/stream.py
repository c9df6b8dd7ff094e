"""What chat, generate and completion share: from a prompt to a job."""

import os
from dataclasses import replace
from functools import partial

import numpy as np

from mlx_driver.backends.engine.job import Job, Priority, Scoring
from mlx_driver.backends.prefix_cache.cache_file import CacheFile
from mlx_driver.backends.prefix_cache.prefix import common_length
from mlx_driver.handlers import options
from mlx_driver.handlers.finishing import OnFinish, Unasked
from mlx_driver.handlers.prompts import Prompt, next_prefix
from mlx_driver.handlers.reply_stream import ReplyStream, plan
from mlx_driver.handlers.session import Language, Session
from mlx_driver.utils import log
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.protocol.events import Finished, Reply
from mlx_driver.utils.protocol.requests import Chat, Generate, Message


def _next_turn(language: Language, request: Chat, last: list[int], reply: Message) -> Job | None:
    prefix = next_prefix(language, request, reply)
    return prefix and Job(
        prefix.ids,
        Unasked(log.debug),
        language.decode,
        marks=prefix.marks,
        media=prefix.media,
        priority=Priority.IDLE,
        builds_on=common_length(np.array(last), np.array(prefix.ids)),
    )


def _scoring(request: Chat | Generate, prompt: Prompt) -> Scoring | None:
    """An image's tokens are not predicted, so scoring starts after the last of them."""
    if request.options.prompt_logprobs is None:
        return None
    start = 1
    if prompt.media:
        prompt.media.stamp(keys := np.array(prompt.ids, np.int64))
        start += int(np.flatnonzero(keys < 0).max(initial=0))
    return Scoring(start, request.options.prompt_logprobs)


def start(session: Session, request: Chat | Generate, prompt: Prompt, reply: Reply) -> None:
    language, settings = session.language, session.settings
    generation = options.resolve(request.options, language.checkpoint, len(prompt.ids))
    stop_if_cancelled()
    planned = plan(language, request, prompt)
    stream = ReplyStream(reply, planned, request, prompt)
    file = CacheFile(request.cache_path, request.cache_trim_tokens) if request.cache_path else None
    job = Job(
        prompt.ids,
        stream,
        language.decode,
        replace(generation, eos_ids=language.vocabulary.eos_ids, constraint=planned.constraint),
        marks=prompt.marks,
        media=prompt.media,
        source=file,
        scoring=_scoring(request, prompt),
    )

    def finish(event: Finished) -> None:
        completed = event.finish_reason != "cancelled"
        event.cache_loaded = file.usable if file else None
        if job.scoring and event.prompt_logprobs is not None:
            event.prompt_logprobs[:0] = [None] * job.scoring.start
        if file and file.spoilt and completed:
            session.files.repair(file, job)
        if settings.drafter is not None and not os.environ.get("MLX_NO_STATS"):
            log.note(
                f"accepted {event.accepted_tokens} of {event.draft_tokens} drafted tokens;"
                f" {event.generation_tokens} tokens in {event.decode_steps} decode steps"
            )
        stream.send(event)
        if isinstance(request, Chat) and completed and settings.cache_memory != 0:
            session.pauses.add(partial(_next_turn, language, request, prompt.ids, stream.message))

    session.inbox.put(replace(job, listener=OnFinish(stream, finish)))
