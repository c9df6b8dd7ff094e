"""`capabilities`, and which methods each kind of model has."""

from mlx_driver.handlers.session import Language, Session
from mlx_driver.utils.chat.capabilities import ModelKind, capabilities
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import Reply, Result
from mlx_driver.utils.protocol.requests import METHODS, Capabilities

PROTOCOL_VERSION = 1

_OF_ANY = ("capabilities", "ready", "tokenize", "stats", "cancel")
_OF_ENCODERS = {"embedding": "embed", "reranker": "rerank"}
_NAMES = {
    "lm": "a language model",
    "vlm": "a vision model",
    "embedding": "an embedding model",
    "reranker": "a reranker",
}


def _kind(language: Language) -> ModelKind:
    if language.framer:
        return language.framer.recipe.kind
    return "vlm" if language.placer else "lm"


def _has(kind: ModelKind, method: str) -> bool:
    if kind in _OF_ENCODERS:
        return method in _OF_ANY or method == _OF_ENCODERS[kind]
    return method not in _OF_ENCODERS.values()


def require(language: Language, method: str) -> None:
    if not _has(kind := _kind(language), method):
        needed = next((name for name, own in _OF_ENCODERS.items() if own == method), "lm")
        message = f"{method} needs {_NAMES[needed]}, and this is {_NAMES[kind]}"
        raise DriverError(message, "unsupported")


def handle(session: Session, request: Capabilities, reply: Reply) -> None:
    language = session.language
    kind, framer = _kind(language), language.framer
    result = capabilities(
        language.prompter,
        methods=[method for method in METHODS if _has(kind, method)],
        model_kind=kind,
        model_max_length=framer.recipe.length if framer else language.checkpoint.context_length,
        protocol_version=PROTOCOL_VERSION,
    )
    reply.send(Result(result))
