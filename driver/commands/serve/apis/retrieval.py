"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and llama.cpp have it."""

import base64
import struct
from collections.abc import AsyncGenerator
from typing import Any

from mlx_driver.commands.serve.apis.base import field, picked
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.commands.serve.transport import Json


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def embeddings(pool: Pool, body: Json) -> AsyncGenerator[Json]:
    name, texts = pool.find(body.get("model")), body.get("input")
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise Refusal(
            400,
            "input: send text, because token ids from another tokenizer would give wrong vectors"
            " (in LangChain, set check_embedding_ctx_length=False)",
        )
    if (form := body.get("encoding_format", "float")) not in ("float", "base64"):
        raise Refusal(400, "encoding_format: expected float or base64")
    async with pool.using(name) as model:
        options = picked(body, ("dimensions", "prompt_name", "truncate"))
        result = await model.embed(body.get("input"), **options)  # type: ignore[arg-type]
    data = [
        {"object": "embedding", "index": n, "embedding": _packed(x) if form == "base64" else x}
        for n, x in enumerate(result.embeddings)
    ]
    yield {"object": "list", "model": name, "data": data, "usage": _usage(result.prompt_tokens)}


async def rerank(pool: Pool, body: Json) -> AsyncGenerator[Json]:
    name, query = pool.find(body.get("model")), field(body, "query", str)
    given = field(body, "documents", list[Any])
    documents: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
    if (count := field(body, "top_n", int, len(documents))) < 0:
        raise Refusal(400, "top_n: it cannot be negative")
    echoes = field(body, "return_documents", bool, False)
    async with pool.using(name) as model:
        ranking = await model.rerank(query, documents, **picked(body, ("truncate",)))
    best = sorted(range(len(documents)), key=lambda index: -ranking.scores[index])[:count]
    results = [
        {"index": index, "relevance_score": ranking.scores[index]}
        | ({"document": {"text": documents[index]}} if echoes else {})
        for index in best
    ]
    yield {"model": name, "results": results, "usage": _usage(ranking.prompt_tokens)}
