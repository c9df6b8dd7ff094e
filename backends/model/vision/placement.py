"""Puts a request's images in the places that its prompt keeps for them."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import takewhile

from mlx_driver.backends.model.media import Media
from mlx_driver.backends.model.vision import images
from mlx_driver.backends.model.vision.families import Family, family_of
from mlx_driver.backends.model.vision.images import Source
from mlx_driver.backends.model.vision.media import Images, Inputs, Piece, Unsplit
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.model.vision.pictures import Picture, Pictures
from mlx_driver.backends.model.vision.processor import Processor
from mlx_driver.backends.model.vision.trial import Encoded, Sample, Trial, Way, sample_image
from mlx_driver.backends.model.vision.whole import Whole, WholePrompts
from mlx_driver.utils import log
from mlx_driver.utils.cancellation import cancellable
from mlx_driver.utils.chat.escape import ESCAPE
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.errors import ContextOverflow, DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import (
    CachePrefill,
    Chat,
    ImagePart,
    Message,
    PromptRequest,
    Score,
    TextPart,
)


def _agreeing(a: list[int], b: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, a, b)))


def _placeholder(prompter: Prompter, image_id: int | None) -> list[int]:
    """The control tokens that the template writes for an image, or else the config's one."""

    def ids(*parts: ImagePart) -> list[int]:
        chat = Chat(messages=[Message("user", [TextPart("a"), *parts])])
        return prompter.encode(prompter.render(chat, generation_prompt=False))

    try:
        without, added = ids(), ids(ImagePart())
    except DriverError:
        return [] if image_id is None or image_id < 0 else [image_id]
    shared = _agreeing(without, added)
    ending = _agreeing(without[shared:][::-1], added[shared:][::-1])
    controls = set(prompter.controls.values())
    marked = [at for at in range(shared, len(added) - ending) if added[at] in controls]
    return added[marked[0] : marked[-1] + 1] if marked else []


def _find(ids: list[int], wanted: list[int], start: int) -> int:
    """The first position of `wanted` from `start` on, or else the end."""
    try:
        while ids[(start := ids.index(wanted[0], start)) : start + len(wanted)] != wanted:
            start += 1
    except ValueError:
        return len(ids)
    return start


class Placer:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, prompter: Prompter, trust_remote_code: bool) -> None:
        self.memos = Memos()
        self.trial: Future[Trial] = Future()  # Set once the weights have been loaded.
        self._prompter = prompter
        self._rows = checkpoint.embedding_rows
        self._processor = Processor(checkpoint, trust_remote_code)
        self._ids = _placeholder(prompter, self._processor.image_id)
        self._text = self._spell(self._ids)
        # An escape within a spelled placeholder breaks the match by itself.
        self._pattern = re.compile(f"{re.escape(self._text)}(?!{ESCAPE})" if self._ids else "(?!)")
        listed = family_of(checkpoint.config)
        self._family, self._is_listed = listed or Family(), bool(listed)
        self._way = Way.SEPARATE if listed and self._ids else None
        self._expands = True  # Whether the model makes more embeddings than there are ids.
        self._trying = threading.Lock()
        self._pictures = Pictures(self._processor, self._family, prompter, self._text, self.memos)
        self._wholes = WholePrompts(self._processor, self.memos)

    def check_count(self, prompt: str, sources: list[str]) -> None:
        if self._ids:
            self._check(len(self._pattern.findall(prompt)), sources)

    def encode(
        self, prompt: str | list[int], request: PromptRequest, limit: int | None
    ) -> tuple[list[int], Media]:
        """The prompt's ids, with each placeholder grown into its image's tokens."""
        entries, size = request.images, request.max_image_size
        enforce("images", len(entries), "images")
        if isinstance(prompt, str):
            self.check_count(prompt, entries)
        way = self._chosen_way()
        if way is Way.SEPARATE:
            return self._separate(prompt, entries, size, limit)
        if isinstance(prompt, list):
            raise DriverError("prompt: this model takes images with text only", "unsupported")
        several = max(request.options.n, request.options.num_beams) > 1
        if way is Way.SEALED and (several or isinstance(request, CachePrefill | Score)):
            message = "this architecture has no cache_prefill, score, n or num_beams with images"
            raise DriverError(f"images: {message}", "unsupported")
        encode = self._wholes.joint if way is Way.JOINT else self._wholes.sealed
        return encode(self._whole(prompt, entries, size, limit), self._length())

    def for_text(self, ids: list[int], request: PromptRequest) -> Media | None:
        """What a prompt without images needs, which on nearly every model is nothing."""
        if self._is_listed or (trial := self.trial.result()).is_causal:
            return None
        if isinstance(request, CachePrefill | Score) or request.options.prompt_logprobs is not None:
            lacks = "it has no cache_prefill, score or prompt_logprobs"
            raise DriverError(f"this model's tokens attend to later ones: {lacks}", "unsupported")
        return Unsplit(max(len(ids) - trial.chunks_text, 1))

    def _length(self) -> Callable[[Inputs], int] | None:
        return self.trial.result().length if self._expands else None

    def _separate(
        self, prompt: str | list[int], entries: list[str], size: int, limit: int | None
    ) -> tuple[list[int], Images]:
        pictures: list[Picture] = []
        total = 0
        for index, entry in enumerate(entries):
            pictures.append(self._pictures.get(*Source.open(index, entry, size)))
            total += sum(len(piece.ids) for piece in pictures[-1].pieces)
            if limit is not None and total > limit:
                raise ContextOverflow(total, limit, exact=False)
        if isinstance(prompt, str):
            # The text around an image can merge with the prompt's, so they are tokenized together.
            framed = (self._spell(p.before) + self._text + self._spell(p.after) for p in pictures)
            text = self._pattern.sub(lambda _: next(framed), prompt)
            ids, pieces = self._grow(self._prompter.encode(text, limit), pictures, entries)
        else:
            ids, pieces = self._grow(prompt, pictures, entries, frame=True)
        return ids, Images(pieces, self._family)

    def _whole(self, prompt: str, entries: list[str], size: int, limit: int | None) -> Whole:
        plain, sources, pixels = self._prompter.encode(prompt, limit), [], []
        if spare := [token for token in plain if token >= self._rows and token not in self._ids]:
            raise DriverError(f"prompt: the model has no embedding for its token {spare[0]}")
        for index, entry in enumerate(entries):
            source, data = Source.open(index, entry, size)
            sources.append(source)
            pixels.append(source.pixels(data))
        opened = self._prompter.vocabulary.bos_id in plain[:1] and prompt.startswith(
            self._spell(plain[:1])
        )
        special = self._processor.adds_special_tokens and not opened
        remake = partial(self._wholes.process, prompt, special, sources)
        inputs = remake(pixels)
        return Whole(inputs, self._span(inputs["input_ids"][0].tolist(), plain), remake)

    def _span(self, ids: list[int], plain: list[int]) -> range:
        """The processor's ids, less the text that they share with the prompt at either end."""
        first = _find(plain, self._ids, 0) if self._ids else len(plain)
        if first == len(plain):
            return range(len(ids))
        start = _agreeing(ids, plain[:first])
        tail = plain[::-1][: _find(plain[::-1], self._ids[::-1], 0)]
        return range(start, len(ids) - _agreeing(ids[start + 1 :][::-1], tail))

    def _chosen_way(self) -> Way:
        """The first request with an image waits for the trial."""
        if self._way:
            return self._way
        with self._trying, cancellable(lambda: False):
            if self._way is None:
                self._way = self._try(2) or self._try(1) or Way.SEALED
            return self._way

    def _try(self, count: int) -> Way | None:
        """The best way for a prompt with so many images, or None if the model cannot take it."""
        trial, entries = self.trial.result(), [sample_image(index) for index in range(count)]
        parts = [part for _ in entries for part in (TextPart("Look at this."), ImagePart())]
        chat = Chat(messages=[Message("user", [*parts, TextPart("What is it?")])])
        try:
            opening = self._prompter.render(chat, generation_prompt=True)
            prompt = opening + "It is a picture of"
            short, whole = (self._whole(text, entries, 0, None) for text in (opening, prompt))
            self._expands = trial.length(whole.inputs) != len(whole.ids)
        except Exception as error:  # A model or its processor may object in any way.
            log.debug(f"a prompt with {count} images cannot be tried: {error!r}")
            return None

        def joint() -> Encoded:
            # As on a later turn, the images' state comes from a prompt that ended earlier.
            ids, media = self._wholes.joint(short, self._length())
            if whole.ids[: len(short.ids) - 1] != short.ids[:-1]:  # The last may merge with more.
                raise ValueError("later text changes the earlier tokens")
            return ids[:-1] + whole.ids[len(short.ids) - 1 :], media

        ways: dict[Way, Callable[[], Encoded]] = {Way.JOINT: joint}
        if count > 1 and self._ids and not self._expands:
            ways = {Way.SEPARATE: partial(self._separate, prompt, entries, 0, None)} | ways
        sealed = partial(self._wholes.sealed, whole, self._length())
        return trial.best(Sample(whole.inputs, sealed, ways))

    def _grow(
        self, given: list[int], pictures: list[Picture], sources: list[str], frame: bool = False
    ) -> tuple[list[int], dict[int, Piece]]:
        """Ids from `tokenize` with images hold their images' tokens already, and stay as given."""
        ids: list[int] = []
        pieces: dict[int, Piece] = {}
        done = 0
        for count, picture in enumerate(pictures):
            own = [token for piece in picture.pieces for token in piece.ids]
            bare, grown = _find(given, self._ids, done), _find(given, own, done)
            if (at := min(bare, grown)) == len(given):
                self._check(count, sources)
            framed = frame and at < grown
            ids += given[done:at] + picture.before * framed
            for piece in picture.pieces:
                pieces[len(ids)] = piece
                ids += piece.ids
            ids += picture.after * framed
            done = at + len(own if at == grown else self._ids)
        return ids + given[done:], pieces

    def _check(self, places: int, sources: list[str]) -> None:
        where = f"the prompt has {places} image parts or {self._text} placeholders"
        if places < len(sources):
            raise DriverError(f"{images.describe(places, sources[places])} has no place: {where}")
        if places > len(sources):
            raise DriverError(f"images[{len(sources)}] is missing: {where}")

    def _spell(self, ids: list[int]) -> str:
        text: str = self._prompter.vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
        return text
