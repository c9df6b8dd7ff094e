"""Which handler serves which path."""

import time
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mlx_driver.commands.serve.apis import chat, completions, messages, responses, retrieval
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.generation import generate
from mlx_driver.commands.serve.guard import Guard
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.commands.serve.transport import (
    Endpoint,
    Handler,
    Intake,
    Json,
    dumps,
    speaks_anthropic,
)


def _json(value: Json, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


def application(pool: Pool, key: str, origins: list[str]) -> ASGIApp:
    intake, started = Intake(), int(time.time())
    handlers: dict[str, Handler] = {
        "/v1/chat/completions": partial(generate, pool, chat.Chat),
        "/v1/completions": partial(generate, pool, completions.Completions),
        "/v1/responses": partial(generate, pool, responses.Responses),
        "/v1/messages": partial(generate, pool, messages.Messages),
        "/v1/messages/count_tokens": partial(messages.count_tokens, pool),
        "/v1/embeddings": partial(retrieval.embeddings, pool),
        "/v1/rerank": partial(retrieval.rerank, pool),
    }

    def described(name: str, request: Request) -> Json:
        if not speaks_anthropic(request.scope):
            return {"id": name, "object": "model", "created": started, "owned_by": "mlx-driver"}
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
        }

    async def models(request: Request) -> Response:
        page = {"has_more": False, "first_id": pool.names[0], "last_id": pool.names[-1]}
        data = [described(name, request) for name in pool.names]
        return _json({"object": "list", "data": data} | page)

    async def model(request: Request) -> Response:
        return _json(described(pool.find(request.path_params["name"]), request))

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    async def refused(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.scope['path']:.200}"
            message = (
                f"there is no {asked}; there is GET /v1/models, and POST {', '.join(handlers)}"
            )
            error = Refusal(error.status_code, message, "not_found")
        assert isinstance(error, Refusal)
        return _json(error.body(speaks_anthropic(request.scope)), error.status)

    routes = [
        *(Route(path, Endpoint(each, intake), methods=["POST"]) for path, each in handlers.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: refused, Refusal: refused})
    guarded = Guard(app, key, origins)
    if not origins:
        return guarded
    # Outermost, because a browser's preflight request carries no key.
    return CORSMiddleware(guarded, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
