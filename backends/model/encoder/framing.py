"""From texts to the tokens that an encoder reads. Nothing here needs MLX."""

from collections.abc import Iterator
from typing import NamedTuple

from mlx_driver.backends.model.encoder.recipe import Answers, Recipe
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.errors import ContextOverflow, DriverError
from mlx_driver.utils.hub.model_files import load_error

SLICE = 256  # Texts that are tokenized in one call.
CHARACTERS_PER_TOKEN = 8  # Twice that of prose. A longer text is read only as far as it matters.
CUT_TOKENS = 32  # More than the tokens at the end of a text that a cut can change.

# The prompt that Qwen3's rerankers were trained on, from their model card.
_QWEN_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_FRAME = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n",
    "<Document>:",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


class Framed(NamedTuple):
    ids: list[int]
    first: int  # How many of them have the token type 0.


class _Tokens(NamedTuple):
    ids: list[int]
    whole: bool  # If not, there are more than the model reads.


class Framer:
    """Safe to share between threads."""

    def __init__(self, recipe: Recipe, prompter: Prompter) -> None:
        self.recipe = recipe
        self._prompter = prompter
        self._tokenizer = tokenizer = prompter.vocabulary.tokenizer
        unknown = prompter.vocabulary.named_tokens.get("unk_token")
        self._controls = {token for text, token in prompter.controls.items() if text != unknown}
        self._unknown = unknown or "\0"
        self._opening = len(prompter.encode(""))
        # The tokens around a text, or around and between two, with how many have the type 0.
        if recipe.asks:
            self._frame = [tokenizer.encode(x, add_special_tokens=False).ids for x in _QWEN_FRAME]
            self._typed = None
        else:
            sample = tokenizer.encode("a", "a" if recipe.kind == "reranker" else None)
            own = len(tokenizer.encode("a", add_special_tokens=False).ids)
            self._frame = _around(sample.ids, sample.special_tokens_mask, own, sample.n_sequences)
            self._typed = sample.type_ids.index(1) - own if 1 in sample.type_ids else None
        self._room = recipe.length - sum(map(len, self._frame))

    def answers(self) -> Answers | None:
        """The tokens whose logits make the score, if the model has no head for one."""
        if self.recipe.answers or self.recipe.classifies or not self.recipe.asks:
            return self.recipe.answers
        yes, no = map(self._tokenizer.token_to_id, ("yes", "no"))
        if yes is None or no is None:
            raise load_error('the tokenizer of a Qwen3 reranker must have "yes" and "no"')
        return Answers(yes, no)

    def prompt(self, name: str | None) -> str:
        if name is None:
            return self.recipe.default_prompt
        if name not in self.recipe.prompts:
            raise DriverError(f"prompt_name: the model's are {', '.join(self.recipe.prompts)}")
        return self.recipe.prompts[name]

    def unpooled(self, prompt: str) -> int:
        if self.recipe.pools_prompt or not prompt:
            return 0
        return len(self._frame[0]) + len(next(self._tokenized([prompt])).ids)

    def whole(self, text: str) -> list[int]:
        """A text of any length, in its frame."""
        return self._frame[0] + self._encode([text])[0] + self._frame[-1]

    def single(
        self, texts: list[str], prompt: str, truncate: bool, subject: str
    ) -> Iterator[Framed]:
        """`subject` names an entry, once it has been formatted with its index."""
        before, after = self._frame
        for index, (ids, whole) in enumerate(self._tokenized(texts, prompt)):
            if len(ids) > self._room and not truncate:
                raise self._overflow(len(ids), whole, subject.format(index))
            if not (framed := before + ids[: self._room] + after):
                raise DriverError(f"{subject.format(index)}: it holds no tokens")
            yield Framed(framed, len(framed))

    def pairs(self, query: str, documents: list[str], truncate: bool) -> Iterator[Framed]:
        (before, between, after), recipe = self._frame, self.recipe
        if recipe.asks:
            query = f"<Instruct>: {recipe.default_prompt or _QWEN_TASK}\n<Query>: {query}\n"
        asked = next(self._tokenized([query], "" if recipe.asks else recipe.default_prompt))
        if len(asked.ids) > self._room and not truncate:
            raise self._overflow(len(asked.ids), asked.whole, "query")
        for index, (ids, whole) in enumerate(self._tokenized(documents, " " * recipe.asks)):
            if (count := len(asked.ids) + len(ids)) > self._room and not truncate:
                raise self._overflow(count, whole, f"documents[{index}], with the query,")
            left, right = _longest_first(len(asked.ids), len(ids), self._room)
            framed = before + asked.ids[:left] + between + ids[:right] + after
            yield Framed(framed, len(framed) if self._typed is None else self._typed + left)

    def _overflow(self, count: int, exact: bool, subject: str) -> DriverError:
        length = self.recipe.length
        error = ContextOverflow(count + length - self._room, length, exact=exact)
        return error.naming(subject, ": shorten it, or set truncate")

    def _tokenized(self, texts: list[str], prompt: str = "") -> Iterator[_Tokens]:
        enough = self._room + CUT_TOKENS
        usual = enough * CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), SLICE):
            stop_if_cancelled()
            own = texts[start : start + SLICE]
            found = self._encode([prompt + text[:usual] for text in own])
            for text, ids in zip(own, found, strict=True):
                read = usual
                while len(text) > read and len(ids) <= enough:
                    stop_if_cancelled()
                    ids = self._encode([prompt + text[: (read := 4 * read)]])[0]
                yield _Tokens(ids, True) if len(text) <= read else _Tokens(ids[:-CUT_TOKENS], False)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        """A text that spells a control token, such as [SEP], stays text."""
        texts = [text.lower() for text in texts] if self.recipe.lowercases else texts
        found = [x.ids for x in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return [
            ids
            if self._controls.isdisjoint(ids) and self._unknown not in text
            else self._prompter.encode(self._prompter.escape(text))[self._opening :]
            for text, ids in zip(texts, found, strict=True)
        ]


def _around(ids: list[int], special: list[int], each: int, count: int) -> list[list[int]]:
    """What lies before, between and after `count` texts of `each` tokens."""
    parts, done = [], 0
    for _ in range(count):
        parts.append(ids[done : (start := special.index(0, done))])
        done = start + each
    return [*parts, ids[done:]]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of each text stays, when the longer is cut until they fit, as in transformers."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
