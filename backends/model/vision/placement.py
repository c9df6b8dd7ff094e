"""Puts a request's images in the places that its prompt keeps for them."""

import re
from functools import partial
from itertools import takewhile

from mlx_driver.backends.model.vision import images
from mlx_driver.backends.model.vision.families import family_of
from mlx_driver.backends.model.vision.media import Images, Piece
from mlx_driver.backends.model.vision.pictures import Picture, Pictures, Processor
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.chat.escape import ESCAPE
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.protocol.limits import enforce
from mlx_driver.utils.protocol.requests import Chat, ImagePart, Message, PromptRequest, TextPart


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
        self._prompter = prompter
        self._processor = Processor(checkpoint, trust_remote_code)
        self._ids = _placeholder(prompter, self._processor.image_id)
        self._text = self._spell(self._ids)
        # An escape within a spelled placeholder breaks the match by itself.
        self._pattern = re.compile(f"{re.escape(self._text)}(?!{ESCAPE})" if self._ids else "(?!)")
        self._family = family_of(checkpoint.config)
        self._pictures = self._family and Pictures(
            self._processor, self._family, prompter, self._text
        )

    def check_count(self, prompt: str, sources: list[str]) -> None:
        if self._ids:
            self._check(len(self._pattern.findall(prompt)), sources)

    def encode(
        self, prompt: str | list[int], request: PromptRequest, limit: int | None
    ) -> tuple[list[int], Images]:
        """The prompt's ids, with each placeholder grown into its image's tokens."""
        sources = request.images
        enforce("images", len(sources), "images")
        if isinstance(prompt, str):
            self.check_count(prompt, sources)
        if not (self._family and self._pictures and self._ids):
            return self._encode_whole(prompt, request, limit)
        pictures: list[Picture] = []
        total = 0
        for index, source in enumerate(sources):
            stop_if_cancelled()
            subject = images.describe(index, source)
            pictures.append(self._pictures.get(source, request.max_image_size, subject))
            total += sum(len(piece.ids) for piece in pictures[-1].pieces)
            if limit is not None and total > limit:
                raise DriverError(
                    f"context length exceeded: the images up to {subject} have {total} tokens,"
                    f" and the context holds {limit}",
                    "context_overflow",
                )
        if isinstance(prompt, str):
            # The text around an image can merge with the prompt's, so they are tokenized together.
            framed = (self._spell(p.before) + self._text + self._spell(p.after) for p in pictures)
            text = self._pattern.sub(lambda _: next(framed), prompt)
            ids, pieces = self._grow(self._prompter.encode(text, limit), pictures, sources)
        else:
            ids, pieces = self._grow(prompt, pictures, sources, frame=True)
        whole = partial(self._pictures.together, pictures)
        return ids, Images(pieces, self._family.bidirectional, whole)

    def _encode_whole(
        self, prompt: str | list[int], request: PromptRequest, limit: int | None
    ) -> tuple[list[int], Images]:
        """For an architecture that runs alone. Its processor gets the prompt with the escapes
        left in, so it cannot find a control token in anyone's text."""
        if isinstance(prompt, list):
            raise DriverError(
                "prompt: this architecture takes images with text only", "unsupported"
            )
        plain, decoded = self._prompter.encode(prompt, limit), []
        for index, source in enumerate(request.images):
            stop_if_cancelled()
            subject = images.describe(index, source)
            data = images.read(source, subject)
            decoded.append(images.decode(data, request.max_image_size, subject))
        opened = self._prompter.vocabulary.bos_id in plain[:1] and prompt.startswith(
            self._spell(plain[:1])
        )
        special = self._processor.adds_special_tokens and not opened
        # Made again when its turn comes: a queue of these would be far larger than its images.
        whole = partial(self._processor, prompt, decoded, "images", special)
        return whole()["input_ids"][0].tolist(), Images({}, False, whole)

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
