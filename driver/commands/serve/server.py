"""Runs the application on uvicorn, from loading the models to the exit status."""

import asyncio
import signal
import socket

import uvicorn

from mlx_driver.commands.serve.app import application
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings

KEEP_ALIVE = 75  # Seconds. Clients drop an idle connection sooner, so the two never race.
GRACE = 2  # Seconds that a stopped server waits for its clients to read their last bytes.


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: Pool) -> None:
        super().__init__(config)
        self._pool = pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing the models ends each open reply with an error, and lets cache writes finish."""
        await asyncio.gather(self._pool.close(), super().shutdown(sockets))


def serve(listener: socket.socket, models: list[Settings], key: str, origins: list[str]) -> int:
    pool, received = Pool(models), list[int]()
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

    async def main() -> None:
        try:
            await pool.preload()
            # uvicorn takes these signals while it serves, and raises them again when it is done.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: received.append(number))
            host, port = listener.getsockname()[:2]
            shown = f"[{host}]" if ":" in host else host
            note(f"serving {', '.join(pool.names)} at http://{shown}:{port}/v1")
            server = _Server(config, pool)
            with server.capture_signals():
                server.should_exit = bool(received)
                await server.serve([listener])
        finally:
            await pool.close()

    asyncio.run(main())
    return 128 + received[0] if received else 0
