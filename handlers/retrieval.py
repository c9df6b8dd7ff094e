"""`embed` and `rerank`: a vector for each text, or a score for each document."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.model.encoder.framing import Framed
from mlx_driver.backends.model.encoder.texts import Texts, Vectors
from mlx_driver.handlers.finishing import OnFinish
from mlx_driver.handlers.session import Session
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Finished, Reply, Result
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import Embed, Rerank
from mlx_driver.utils.protocol.results import EmbedResult, RerankResult

DECIMALS = 9  # Beyond float32's precision in a unit vector, and half as long as a float64's digits.


def embed(session: Session, request: Embed, reply: Reply) -> None:
    framer = session.language.framer
    assert framer
    given, recipe = request.input, framer.recipe
    texts, subject = ([given], "input") if isinstance(given, str) else (given, "input[{}]")
    enforce("texts", len(texts), "input")
    prompt, size = framer.prompt(request.prompt_name), request.dimensions
    rows: list[Any] = []

    def deliver(vectors: Vectors) -> None:
        if size and size > vectors.shape[1]:
            raise DriverError(f"dimensions: the model's vectors have only {vectors.shape[1]}")
        kept = vectors[:, : size or recipe.default_dimensions].astype(np.float64)
        if recipe.normalizes:
            kept /= np.maximum(np.sqrt((kept * kept).sum(axis=1, keepdims=True)), 1e-12)
        # As JSON a vector takes a third of the memory, and the last step need not encode them all.
        rows.extend(msgspec.Raw(msgspec.json.encode(x)) for x in kept.round(DECIMALS).tolist())

    framed = framer.single(texts, prompt, request.truncate, subject)
    own = Texts(deliver, unpooled=framer.unpooled(prompt))
    _submit(session, framed, own, reply, lambda tokens: EmbedResult(rows, tokens))


def rerank(session: Session, request: Rerank, reply: Reply) -> None:
    framer = session.language.framer
    assert framer
    enforce("texts", len(request.documents), "documents")
    scores: list[float] = []
    framed = framer.pairs(request.query, request.documents, request.truncate)
    own = Texts(lambda vectors: scores.extend(vectors[:, 0].tolist()))
    _submit(session, framed, own, reply, lambda tokens: RerankResult(scores, tokens))


def _submit(
    session: Session,
    framed: Iterator[Framed],
    texts: Texts,
    reply: Reply,
    result: Callable[[int], object],
) -> None:
    language = session.language
    ids: list[int] = []
    for each in framed:
        if (token := max(each.ids)) >= language.checkpoint.embedding_rows:
            message = f"text {len(texts.firsts)}: the model has no embedding for its token {token}"
            raise DriverError(message)
        ids += each.ids
        texts.add(len(each.ids), each.first)

    def finish(event: Finished) -> None:
        reply.send(event if event.finish_reason == "cancelled" else Result(result(len(ids))))

    if ids:
        session.inbox.put(Job(ids, OnFinish(reply, finish), language.decode, texts=texts))
    else:
        reply.send(Result(result(0)))
