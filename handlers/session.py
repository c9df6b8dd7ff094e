"""One model, from its name to a running engine. Handlers use each part as soon as it exists."""

import gc
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.grammar import Planner
from mlx_driver.backends.model import patches
from mlx_driver.backends.model.admission import admit_drafter, admit_model, check_vocabulary
from mlx_driver.backends.model.encoder.framing import Framer
from mlx_driver.backends.model.encoder.recipe import read_recipe
from mlx_driver.backends.model.vision.choice import is_assistant, uses_vlm
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.handlers.host_files import HostFiles
from mlx_driver.handlers.pauses import Pauses
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.chat.text import Decoder
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.errors import Code, DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.protocol.events import Event, Progress, Reply, Result, error_event
from mlx_driver.utils.settings import Settings

if TYPE_CHECKING:
    from mlx_driver.backends.engine.loop import Engine
    from mlx_driver.backends.model.vision.placement import Placer


@dataclass(frozen=True)
class Language:
    """All that is known of a model without its weights."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary
    prompter: Prompter
    planner: Planner
    decode: Decoder
    placer: "Future[Placer] | None"  # On mlx-vlm only. Importing that takes a while.
    framer: Framer | None = None  # For an encoder only.


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inbox = Inbox()
        self._writer = Writer(self.inbox.wake)
        self.files = HostFiles(self.inbox, self._writer)
        self.pauses = Pauses(self.inbox)
        self.loaded = False
        self.failure: DriverError | None = None
        self._language: Future[Language] = Future()
        self._lock = threading.Lock()
        self._watchers: list[Reply] = []
        self._latest: Event | None = None

    def start(self) -> threading.Thread:
        """The thread that owns MLX. It ends after `close`, or with a `failure`."""
        thread = threading.Thread(target=self._run, name="mlx", daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        self.inbox.close()

    @property
    def language(self) -> Language:
        return self._language.result()

    def watch(self, reply: Reply) -> None:
        """Tell `reply` how loading goes, and how it ends."""
        with self._lock:
            self._watchers.append(reply)
            if self._latest:
                reply.send(self._latest)
            if self.loaded or self.failure:
                self._watchers.clear()

    def _announce(self, event: Event) -> None:
        with self._lock:
            self._latest = event
            self.loaded |= isinstance(event, Result)
            for reply in self._watchers:
                reply.send(event)

    def _compiling(self, done: int, total: int) -> None:
        self._announce(Progress("compile", done, total))

    def _resolve(self, name: str, revision: str | None, subfolder: str | None) -> Checkpoint:
        def progress(done: int, total: int) -> None:
            self._announce(Progress("download", done, total))

        admit = admit_model if name == self.settings.model else admit_drafter
        return Checkpoint.resolve(
            name, revision, subfolder, progress, partial(admit, self.settings)
        )

    def _read_language(self) -> Language:
        settings = self.settings
        checkpoint = self._resolve(settings.model, settings.revision, settings.subfolder)
        self._announce(Progress("load", 0, 2))
        vocabulary = Vocabulary.load(checkpoint.folder, settings.trust_remote_code)
        check_vocabulary(checkpoint, vocabulary)
        tokenizer = vocabulary.tokenizer
        prompter = Prompter(vocabulary)
        planner = Planner(prompter, checkpoint.vocab_size)
        if recipe := read_recipe(checkpoint, settings):
            parts = checkpoint, vocabulary, prompter, planner, Decoder(tokenizer)
            return Language(*parts, None, Framer(recipe, prompter))
        placer: Future[Placer] | None = Future() if uses_vlm(checkpoint, settings) else None
        return Language(checkpoint, vocabulary, prompter, planner, Decoder(tokenizer), placer)

    def _read_processor(self, language: Language) -> None:
        if language.placer:
            from mlx_driver.backends.model.vision.placement import Placer

            patches.for_images()
            trusted = self.settings.trust_remote_code
            language.placer.set_result(Placer(language.checkpoint, language.prompter, trusted))

    def _find_drafter(self, name: str) -> Checkpoint:
        drafter = self._resolve(name, None, None)
        if is_assistant(drafter):  # It has no tokenizer, and mlx-vlm checks that it fits.
            return drafter
        own = Vocabulary.load(drafter.folder, self.settings.trust_remote_code)
        if own.tokenizer.get_vocab() != self.language.vocabulary.tokenizer.get_vocab():
            message = f"--drafter {name} has another vocabulary than {self.settings.model}"
            raise DriverError(message, "load_failed")
        return drafter

    @contextmanager
    def _engine(self, language: Language, drafter: Checkpoint | None) -> Iterator["Engine"]:
        """MLX is imported here, on the thread that will use it."""
        settings, checkpoint = self.settings, language.checkpoint
        parts = self.inbox, self._writer, self._compiling
        if language.framer:
            from mlx_driver.backends.build_encoder import build_encoder

            yield build_encoder(settings, checkpoint, language.framer, *parts)
            return
        from mlx_driver.backends.build import build_engine
        from mlx_driver.backends.distributed.process_group import process_group_for

        with process_group_for(settings, checkpoint, self._fail) as group:
            placer = language.placer.result() if language.placer else None
            yield build_engine(settings, checkpoint, drafter, *parts, group, placer)

    def _run(self) -> None:
        settings = self.settings
        patches.for_imports()
        gc.disable()  # What loading makes lives for good, and scanning it pauses a step for long.
        try:
            self._language.set_result(language := self._read_language())
            drafter = self._find_drafter(settings.drafter) if settings.drafter else None
            self._read_processor(language)
            self._announce(Progress("load", 1, 2))
            with self._engine(language, drafter) as engine:
                gc.freeze()
                gc.enable()
                self._announce(Progress("load", 2, 2))
                self._announce(Result({}))
                engine.run()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """End the session, from any thread. The first cause stands."""
        code: Code = "internal" if self.loaded else "load_failed"
        self.failure = self.failure or DriverError(error_event(error).error, code)
        if not self._language.done():
            self._language.set_exception(self.failure)
        elif not self._language.exception() and (placer := self.language.placer):
            with suppress(InvalidStateError):
                placer.set_exception(self.failure)
        self._announce(error_event(self.failure))
        self.close()
