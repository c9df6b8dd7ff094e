"""A rank other than 0: loads its shard of the model, and does to its states as it is told."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.device.storage import Row, Storage
from mlx_driver.backends.distributed import messages, ring, shard, tensors
from mlx_driver.backends.distributed.messages import Message
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.model import patches
from mlx_driver.backends.model.base import Segment
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.loading import load_text_model, select_device
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils.hub.checkpoint import Checkpoint

Send = Callable[[Message], None]


_indices = partial(np.array, dtype=np.int32)


class _Mirror:
    def __init__(self, runner: Runner, memory: Memory, send: Send) -> None:
        self._runner = runner
        self._memory = memory
        self._send = send
        self._states: dict[int, RecurrentState] = defaultdict(runner.pool.new_recurrent)
        self._steps = 0

    def obey(self, command: Message) -> None:
        match command:
            case messages.Forward(segments):
                self._runner.run(list(map(self._segment, segments)))
                self._steps += 1
                self._memory.after_step(
                    self._steps, any(len(s.tokens) > s.outputs for s in segments)
                )
            case messages.Free(numbers):
                for number in numbers:
                    self._states.pop(number, None)
            case messages.OnStorage(number):
                self._on_storage(command, self._runner.pool.groups[number].storage)
            case messages.OnRecurrent(number):
                self._on_recurrent(command, self._states[number])

    def _segment(self, given: messages.Segment) -> Segment:
        stop = given.start + len(given.tokens)
        rows = [Row(_indices(places), first, given.start, stop) for places, first in given.rows]
        recurrent = None if given.recurrent is None else self._states[given.recurrent]
        return Segment(given.tokens, given.start, given.outputs, rows, recurrent)

    def _on_storage(self, verb: Message, storage: Storage) -> None:
        match verb:
            case messages.Resize(_, capacity):
                storage.resize(capacity)
            case messages.Copy(_, sources, targets):
                storage.copy(_indices(sources), _indices(targets))
            case messages.Read(_, places, offset, count):
                layers = storage.read(_indices(places), offset, count)
                self._send(messages.Layers([list(map(tensors.pack, own)) for own in layers]))
            case messages.Write(_, places, offset, packed):
                layers = [list(map(tensors.unpack, own)) for own in packed]
                storage.write(_indices(places), offset, layers)

    def _on_recurrent(self, verb: Message, state: RecurrentState) -> None:
        match verb:
            case messages.Fork(_, twin):
                self._states[twin] = state.fork()
            case messages.LeaveBatch():
                state.leave_batch()
            case messages.GetSnapshot():
                self._send(messages.Saved(tensors.pack_snapshot(state.snapshot())))
            case messages.Restore(_, snapshot):
                state.restore(tensors.unpack_snapshot(snapshot))


def follow(setup: messages.Setup, receive: Callable[[], Message], send: Send) -> NoReturn:
    settings = setup.settings
    shard.set_environment(settings, setup.envs, setup.sharers)
    checkpoint = Checkpoint.resolve(settings.model, settings.revision, settings.subfolder)
    patches.for_imports()
    select_device(settings)
    send(messages.Listening(ring.free_addresses(setup.ips)))
    join = receive()
    assert isinstance(join, messages.Join)
    split = partial(shard.split, group=ring.join(setup.rank, join.addresses, setup.sharers))
    model = load_text_model(checkpoint, settings, prepare=split)
    memory, ops = Memory([model], settings.memory, setup.sharers), choose_ops(model, settings)
    send(messages.Loaded(shard.identity(checkpoint, settings, ops), memory.weights, memory.free))
    receive()  # The word to probe.
    runner = shard.ShardRunner(TextBackend(model), ops, settings.kv_bits)
    send(messages.Probed(runner.shapes))
    mirror = _Mirror(runner, memory, send)
    while True:
        mirror.obey(receive())
