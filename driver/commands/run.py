"""`mlx-driver run`: the driver for a person at a terminal."""

import argparse
import sys
from queue import Empty, SimpleQueue
from typing import Any, TextIO

from mlx_driver.arguments import add_model_arguments, settings_from
from mlx_driver.handlers.routes import handle
from mlx_driver.handlers.session import Session
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol import decoding
from mlx_driver.utils.protocol.events import Error, Event, Finished, Reasoning, Result, Text

_OPTIONS = ("max_tokens", "temperature", "top_p", "seed", "num_beams", "n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", help="without it, an interactive chat")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as given, with no chat template")
    add("--image", action="append", default=[], metavar="FILE", help="may be repeated")
    add("--max-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, metavar="N")
    add("--num-beams", type=int, metavar="N", help="search for the likeliest replies")
    add("-n", type=int, metavar="N", help="print this many candidates")
    add_model_arguments(parser)


class _Reply:
    tagged = True

    def __init__(self) -> None:
        self.cancelled = False
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.send = self.events.put

    def blocked(self) -> bool:
        return self.events.qsize() > 1024


class _Terminal:
    def __init__(self, session: Session, args: argparse.Namespace, out: TextIO) -> None:
        self._session = session
        self._args = args
        self._out = out
        self._history: list[dict[str, Any]] = []
        self.interrupted = False

    def answer(self, prompt: str) -> None:
        args = self._args
        request: dict[str, Any] = {"options": {name: getattr(args, name) for name in _OPTIONS}}
        if args.raw or not self._session.language.vocabulary.template:
            text = f"{args.system}\n\n{prompt}" if args.system else prompt
            self.ask(request | {"method": "generate", "prompt": text, "images": args.image})
            return
        content: Any = prompt
        if args.image and not self._history:
            content = [*({"type": "image"} for _ in args.image), {"type": "text", "text": prompt}]
        system = [{"role": "system", "content": args.system}] if args.system else []
        turns = [*self._history, {"role": "user", "content": content}]
        text = self.ask(
            request | {"method": "chat", "messages": system + turns, "images": args.image}
        )
        self._history = [*turns, {"role": "assistant", "content": text}]

    def ask(self, request: dict[str, Any]) -> str:
        """Show the reply as it comes, and return its text. Ctrl-C cancels it."""
        reply, pieces = _Reply(), []
        streams = (self._args.n or 1) == 1
        handle(self._session, decoding.decode(request), reply)
        while True:
            try:
                event = reply.events.get(timeout=0.1)
                if isinstance(event, Text | Reasoning) and streams:
                    print(
                        event.text,
                        end="",
                        file=self._out if isinstance(event, Text) else sys.stderr,
                        flush=True,
                    )
            except Empty:
                if self._session.failure:
                    raise self._session.failure from None
                continue
            except KeyboardInterrupt:
                if reply.cancelled or not self._session.loaded:
                    raise
                self.interrupted = reply.cancelled = True
                continue
            match event:
                case Text():
                    pieces.append(event.text)
                case Error():
                    raise DriverError(event.error, event.code)
                case Finished():
                    self._summarise(event, streams)
            if isinstance(event, Finished | Result):
                return "".join(pieces)

    def _summarise(self, done: Finished, streamed: bool) -> None:
        if streamed:
            print(file=self._out, flush=True)
        else:
            for rank, candidate in enumerate(done.candidates or (), 1):
                print(
                    f"{rank}. [{candidate.score:.3f}] {candidate.text}", file=self._out, flush=True
                )
        read = 1000 * (done.prompt_tokens - done.cached_tokens) / max(done.timings.prefill_ms, 0.01)
        written = 1000 * max(done.generation_tokens - 1, 0) / max(done.timings.decode_ms, 0.01)
        log.note(
            f"prompt {done.prompt_tokens} tokens ({done.cached_tokens} cached), {read:.0f} tok/s;"
            f" reply {done.generation_tokens} tokens, {written:.1f} tok/s; seed {done.seed}"
        )

    def converse(self) -> None:
        log.note("type a message and Enter. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            try:
                if line.strip():
                    self.answer(line.rstrip("\r\n"))
            except DriverError as error:
                if self._session.failure:
                    raise
                log.note(str(error))


def run(args: argparse.Namespace) -> int:
    out, sys.stdout = sys.stdout, sys.stderr  # Only the answer goes to stdout.
    session = Session(settings_from(args))
    model, terminal = session.start(), _Terminal(session, args, out)
    try:
        terminal.ask({"method": "ready"})
        if args.prompt is None:
            terminal.converse()
        else:
            terminal.answer(args.prompt)
        session.close()
        model.join()
    except DriverError as error:
        log.note(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 0
    return 130 if terminal.interrupted and args.prompt is not None else 0
