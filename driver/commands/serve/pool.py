"""The models that are served: one driver each, and only as many loaded as the memory holds."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from mlx_driver.client import AsyncModel, DriverError
from mlx_driver.client.async_model import Loading
from mlx_driver.commands.loading import starting
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings


class _Stay:
    """One model's time in memory, from the request that asks for it until it is unloaded."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loading: asyncio.Task[AsyncModel]
        self.users = 0  # With those that wait for it to load.
        self.last_used = 0.0
        self.idle = asyncio.Event()


class Pool:
    def __init__(self, models: list[Settings]) -> None:
        self._memory = models[0].memory or 0
        if len(models) > 1:
            from mlx_driver.commands.serve import shares

            weights = {each.model: shares.weight_bytes(each) for each in models}
            self._memory = self._memory or shares.machine_memory(models[0])
            limits = shares.divide(self._memory, weights)
            models = [replace(each, memory=limits[each.model]) for each in models]
        self._settings = {each.model: each for each in models}
        self.names = list(self._settings)
        self._open: dict[str, _Stay] = {}  # The stays that a new request may join.
        self._resident: dict[_Stay, AsyncModel] = {}
        self._turn = asyncio.Lock()  # Loads go one at a time, in order of arrival.
        self._closed = False

    def find(self, name: object) -> str:
        """A request that names no model gets the first."""
        if name is None or name == "":
            return self.names[0]
        if not isinstance(name, str) or name not in self._settings:
            message = f"the model {name!r:.200} is not served; there is {', '.join(self.names)}"
            raise Refusal(404, message, "model_not_found")
        return name

    async def preload(self) -> None:
        for name, settings in self._settings.items():
            if self._fits(settings):
                async with self.using(name):
                    pass

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[AsyncModel]:
        if not (stay := self._open.get(name)):
            stay = self._open[name] = _Stay(self._settings[name])
            stay.loading = asyncio.create_task(self._load(stay))
            stay.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        stay.users += 1
        stay.idle.clear()
        try:
            yield await asyncio.shield(stay.loading)
        finally:
            stay.users -= 1
            stay.last_used = time.monotonic()
            if not stay.users:
                stay.idle.set()

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(model.close() for model in self._resident.values()))

    def _fits(self, settings: Settings) -> bool:
        taken = sum(stay.settings.memory or 0 for stay in self._resident)
        return taken + (settings.memory or 0) <= self._memory

    async def _load(self, stay: _Stay) -> AsyncModel:
        name = stay.settings.model
        async with self._turn:
            try:
                while stay.users and not self._fits(stay.settings):
                    await self._unload_one(name)
                if self._closed or not stay.users:
                    raise DriverError("the server is stopping", "closed")
                with starting(stay.settings) as options:
                    self._resident[stay] = AsyncModel(name, options)
                    return await Loading(self._resident[stay])
            except BaseException:
                del self._open[name]
                self._resident.pop(stay, None)
                raise

    async def _unload_one(self, wanted: str) -> None:
        """A busy model takes no more requests, so a steady stream of them starves no other."""
        stay = min(self._resident, key=lambda each: (each.users > 0, each.last_used))
        del self._open[stay.settings.model]
        await stay.idle.wait()
        note(f"unloading {stay.settings.model} to make room for {wanted}")
        await self._resident[stay].close()
        del self._resident[stay]
