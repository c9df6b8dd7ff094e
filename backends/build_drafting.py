"""Loads whatever is to draft for a model, and puts its proposers together."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import mlx.nn as nn

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.speculation.assistant import Assistant
from mlx_driver.backends.engine.speculation.draft_model import DraftModel
from mlx_driver.backends.engine.speculation.lookup import Lookup
from mlx_driver.backends.engine.speculation.own_head import OwnHead
from mlx_driver.backends.engine.speculation.proposer import Proposer
from mlx_driver.backends.engine.speculation.store import Store, share_of
from mlx_driver.backends.model.base import Backend
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.loading import load_text_model
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.model.vision.choice import is_assistant, ships_head
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as
from mlx_driver.utils.settings import Settings

if TYPE_CHECKING:
    from mlx_driver.backends.model.drafters.loading import Network
    from mlx_driver.backends.model.mlx_vlm import VisionBackend

LEAST_SHARE = 1 / 16  # Not every kind of cache says how large it is.
OWN_HEAD = "own MTP head"  # Its name among the shortcuts in `stats`.


class Drafting:
    """`models` are the weights that `--drafter` adds, which count with the model's."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        drafter: Checkpoint | None,
        backend: Backend,
        vision: "VisionBackend | None",
    ) -> None:
        self._settings, self._checkpoint = settings, checkpoint
        self._target, self._vision = backend.model, vision
        self.models: list[nn.Module] = []
        self._network: Network | None = None
        self._small: Runner | None = None
        if drafter and is_assistant(drafter):
            self._network = self._open(drafter)
            self._network.evaluate(settings)
            self.models.append(self._network.model)
        elif drafter:
            self.models.append(load_text_model(drafter, replace(settings, adapter=None)))

    def reserve(self, runner: Runner) -> float:
        """The share of the memory for state that the model must leave to a draft model."""
        if self._network or not self.models:
            return 0.0
        self._small = Runner(
            TextBackend(self.models[0]), choose_ops(self.models[0], self._settings)
        )
        return share_of(self._small, runner)

    def proposers(self, runner: Runner, memory: Memory, budget: Budget) -> list[Proposer]:
        settings = self._settings
        if small := self._small:
            store = Store(small, memory, share_of(small, runner), settings.cache_memory)
            return [
                Lookup(),
                DraftModel(small, store, runner.vocab_size, settings.draft_block_size),
            ]
        guest: Assistant | OwnHead | None = None
        if self._network:
            with failing_as("--drafter does not fit this model"):
                self._tap(self._network, runner)
                guest = self._assistant(self._network, runner, memory)
        elif ships_head(self._checkpoint, settings):
            guest = self._own_head(runner, memory, budget)
        budget.guests += [guest] if guest else []
        return [Lookup(), guest] if guest else [Lookup()]

    def _open(self, checkpoint: Checkpoint) -> "Network":
        from mlx_driver.backends.model.drafters.loading import Network

        return Network.open(checkpoint, self._target, self._settings)

    def _tap(self, network: "Network", runner: Runner) -> None:
        """Where a model cannot return its last hidden state, the output head's input serves."""
        from mlx_driver.backends.model.drafters.probe import tapped

        if self._vision:
            self._vision.tap_options = network.tap_options
            runner.tap(self._vision.tapped)
        if network.kind == "mtp" and tapped(runner)[1] is None:
            runner.tap(None)

    def _assistant(self, network: "Network", runner: Runner, memory: Memory) -> Assistant:
        from mlx_driver.backends.model.drafters.probe import probed

        settings = self._settings
        choose_ops(network.model, settings)  # On a CPU, this gives its layers their kernels.
        drafter = probed(network, self._target, runner)
        # It is a guest, so the target may claim this too. The share need only bound its cache.
        share = min(max(2 * share_of(drafter, runner), LEAST_SHARE), 1)
        store = Store(drafter, memory, share, settings.cache_memory)
        return Assistant(drafter, store, runner.vocab_size, settings.draft_block_size)

    def _own_head(self, runner: Runner, memory: Memory, budget: Budget) -> OwnHead | None:
        from mlx_driver.backends.model.drafters.loading import knows_head

        def load() -> Assistant:
            network = opened.pop() if opened else self._open(self._checkpoint)
            network.evaluate(self._settings)
            return self._assistant(network, runner, memory)

        if not knows_head(self._checkpoint):
            return None
        judge = partial(runner.probe.record, OWN_HEAD)
        try:
            opened = [self._open(self._checkpoint)]
            self._tap(opened[0], runner)
        except Exception as error:  # The model works without it.
            judge(str(error))
            return None
        judge(None)
        return OwnHead(load, opened[0].nbytes, budget, judge)
