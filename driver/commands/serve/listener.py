"""uvicorn, stopped by our own signal handling and at once."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from mlx_driver.commands.serve.app import application
from mlx_driver.commands.serve.pool import Pool

KEEP_ALIVE = 75  # Seconds. Clients drop an idle connection sooner, so the two never race.
GRACE = 2  # Seconds that a stopped server waits for its clients to read their last bytes.


class Listener(uvicorn.Server):
    def __init__(self, pool: Pool, key: str, origins: list[str], stopped: asyncio.Future[int]):
        config = uvicorn.Config(
            application(pool, key, origins),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=GRACE,
        )
        super().__init__(config)
        self._pool = pool
        self._stopped = stopped

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        ticking = asyncio.ensure_future(super().main_loop())
        await self._stopped
        ticking.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing the models ends each open reply with an error, and lets cache writes finish."""
        if self.server_state.tasks:
            await asyncio.gather(self._pool.close(), super().shutdown(sockets))
