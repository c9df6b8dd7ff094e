"""A rank other than 0: loads its shard of the model, and does to its states as it is told."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from mlx_driver.backends.build import choose_ops
from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.distributed import messages, ring, shard, tensors
from mlx_driver.backends.distributed.messages import Message
from mlx_driver.backends.kv.state import Savepoint, State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.loading import load_text_model, select_device
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.prefix import Prefix, Span
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint

Send = Callable[[Message], None]


class _Mirror:
    def __init__(self, runner: Runner, memory: Memory, send: Send) -> None:
        self._runner = runner
        self._memory = memory
        self._send = send
        self._states: dict[int, State] = defaultdict(runner.new_state)
        self._savepoints: dict[int, Savepoint] = {}
        self._pieces: list[Span] = []
        self._steps = 0

    def obey(self, command: Message) -> None:
        match command:
            case messages.Forward(rows):
                self._forward(rows)
            case messages.Free(numbers):
                for number in numbers:
                    self._states.pop(number, None)
                    self._savepoints.pop(number, None)
            case messages.Piece():
                self._pieces.append(tensors.unpack_span(command))
            case messages.Verb(number):
                self._apply(command, self._states[number])

    def _forward(self, rows: list[messages.Row]) -> None:
        if any(self._states[row.state].length != row.start for row in rows):
            raise DriverError("its state is out of step with rank 0's", "internal")
        self._runner.forward([Feed(self._states[r.state], r.tokens, r.outputs) for r in rows])
        self._steps += 1
        self._memory.after_step(self._steps, any(len(row.tokens) > row.outputs for row in rows))

    def _apply(self, verb: messages.Verb, state: State) -> None:
        match verb:
            case messages.Release(_, position):
                state.release(position)
            case messages.Save(number):
                self._savepoints[number] = state.savepoint()
            case messages.Rewind(number, length):
                state.rewind(length, self._savepoints[number])
            case messages.Become(_, other, shared):
                state.become(self._states[other], shared)
            case messages.Restore(_, length, shared, whole, cells):
                spans, self._pieces = self._pieces, []
                saved = {length: tensors.unpack(cells)}
                # Rank 0 has matched the keys. Here only their number counts.
                state.restore(Prefix(np.zeros(length, np.int64), spans, saved), shared, whole)
            case messages.GetSpans(_, start):
                for span in state.spans(start):
                    self._send(tensors.pack_span(span))
            case messages.GetCheckpoint():
                self._send(messages.Cells(tensors.pack(state.checkpoint())))


def follow(setup: messages.Setup, receive: Callable[[], Message], send: Send) -> NoReturn:
    settings = setup.settings
    shard.set_environment(settings, setup.envs, setup.sharers)
    checkpoint = Checkpoint.resolve(settings.model, settings.revision, settings.subfolder)
    select_device(settings)
    send(messages.Listening(ring.free_addresses(setup.ips)))
    join = receive()
    assert isinstance(join, messages.Join)
    split = partial(shard.split, group=ring.join(setup.rank, join.addresses, setup.sharers))
    model = load_text_model(
        checkpoint, settings, tokenizer_size=setup.tokenizer_size, prepare=split
    )
    memory, ops = Memory([model], settings.memory, setup.sharers), choose_ops(model, settings)
    send(messages.Loaded(shard.identity(checkpoint, settings, ops), memory.weights, memory.free))
    receive()  # The word to probe.
    runner = shard.ShardRunner(TextBackend(model), ops, settings.kv_bits)
    send(messages.Probed(runner.shapes))
    mirror = _Mirror(runner, memory, send)
    while True:
        mirror.obey(receive())
