"""The model under test: its running driver, and its files as the checks read them for reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlx_driver.client import load
from mlx_driver.commands.loading import load_options
from mlx_driver.commands.verify.outcome import Skip
from mlx_driver.commands.verify.replies import Driver, Request
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings


def turns(*texts: str) -> list[dict[str, str]]:
    """A conversation that the user opens."""
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


@contextmanager
def start(settings: Settings) -> Iterator[Driver]:
    """The user's own cache folder would make a cold run warm, and is not ours to fill."""
    options = load_options(replace(settings, cache_dir=None))
    with load(settings.model, **options) as model:
        yield Driver(model)


class Subject:
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self.settings = settings
        self.driver = driver
        self.checkpoint = Checkpoint.resolve(settings.model, settings.revision, settings.subfolder)
        self.vocabulary = Vocabulary.load(self.checkpoint.folder, settings.trust_remote_code)
        described = driver.result("capabilities")
        self.chats: bool = described["features"]["apply_chat_template"]
        self.sees: bool = described["model_kind"] == "vlm"
        self.methods: list[str] = described["methods"]
        self.length: int = described["features"]["model_max_length"]

    def need_template(self) -> None:
        if not self.chats:
            raise Skip("the model has no chat template")

    def tokenize(self, **fields: Any) -> list[int]:
        return list(self.driver.result("tokenize", **fields)["token_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self.vocabulary.tokenizer.decode(ids, skip_special_tokens=False))

    def render(self, messages: list[dict[str, str]]) -> str:
        return str(self.driver.result("render", messages=messages)["formatted_prompt"])

    def request(self, text: str, **options: Any) -> Request:
        """Greedy and without speculation, unless `options` say otherwise."""
        asked: Request = {"method": "generate", "prompt": text}
        if self.chats:
            asked = {"method": "chat", "messages": turns(text)}
        return asked | {"options": {"temperature": 0, "speculate": False, "logprobs": 2} | options}

    def endless(self, text: str, tokens: int, **options: Any) -> Request:
        """A request whose reply runs to `tokens`, however soon the model would stop."""
        known = [eos for eos in self.vocabulary.eos_ids if eos < self.checkpoint.vocab_size]
        bias = dict.fromkeys(known, -100)
        return self.request(text, max_tokens=tokens, logit_bias=bias, **options)
