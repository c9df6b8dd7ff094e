"""A chat template on a vocabulary of bytes, with a stand-in for the model and the engine."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mlx_driver.backends.grammar import Constraint, Plan, Planner
from mlx_driver.utils.chat.markup import Part
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.protocol.decoding import decode
from mlx_driver.utils.protocol.requests import Chat

# What real vocabularies have as single tokens.
_TOKEN = re.compile(
    r"<[|｜][^<>\s]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<escape>|｜DSML｜"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
_ENDINGS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>")


def byte_tokenizer(tokens: Iterable[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in sorted(set(tokens))])
    return tokenizer


def request(messages: Sequence[Any] = ({"role": "user", "content": "Go."},), **fields: Any) -> Chat:
    chat = decode({"method": "chat", "messages": list(messages), **fields})
    assert isinstance(chat, Chat)
    return chat


class Subject:
    def __init__(
        self, template: str, tokenizer: Tokenizer | None = None, endings: Iterable[str] = _ENDINGS
    ) -> None:
        self.tokenizer = tokenizer = tokenizer or byte_tokenizer(_TOKEN.findall(template))
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        ids = (tokenizer.token_to_id(text) for text in endings)
        self.eos_ids = frozenset(token for token in ids if token is not None)
        named, size = {"bos_token": "<s>", "eos_token": "</s>"}, tokenizer.get_vocab_size()
        vocabulary = Vocabulary(
            tokenizer, size, self.eos_ids, None, {}, {}, added, named, {"default": template}, None
        )
        self.prompter = Prompter(vocabulary)
        self.dialect = self.prompter.dialect
        # Models often have more logits than tokens.
        self.planner = Planner(self.prompter, size + 5)

    def render(self, messages: Sequence[Any], generation_prompt: bool = True, **fields: Any) -> str:
        return self.prompter.render(
            request(messages, **fields), generation_prompt=generation_prompt
        )

    def plan(
        self, tools: Sequence[Any] = (), prompt: str = "", primer: str = "", **options: Any
    ) -> Plan:
        """The plan for a reply to a prompt that ends with `prompt`."""
        return self.planner.plan(
            request(tools=list(tools), options=options), prompt + primer, primer
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    def allows(self, constraint: Constraint | None, text: str) -> bool:
        """Whether a model could write `text`, and then stop."""
        assert constraint
        constraint = constraint.copy()
        for token in (*self.encode(text), min(self.eos_ids)):
            if (mask := constraint.allowed()) is not None and not mask[token]:
                return False
            constraint.consume(token)
        return True

    def walk(
        self, constraint: Constraint | None, seed: int, limit: int = 2000, forcing: bool = True
    ) -> list[int] | None:
        """Tokens chosen at random until the reply ends or is free. None if that takes too long."""
        assert constraint
        rng, constraint = np.random.default_rng(seed), constraint.copy()
        tokens = constraint.start() if forcing else []
        while not constraint.complete and (mask := constraint.allowed()) is not None:
            if len(tokens) > limit:
                return None
            if (token := int(rng.choice(np.flatnonzero(mask)))) in self.eos_ids:
                break
            tokens.append(token)
            if forcing:
                tokens += constraint.advance(token)
            else:
                constraint.consume(token)
        return tokens


def parts_of(plan: Plan, pieces: Iterable[str]) -> list[Part]:
    """A whole reply as the parser gives it. DriverError if it is invalid."""
    parser = plan.parser()
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    if parser.error:
        raise parser.error
    return parts
