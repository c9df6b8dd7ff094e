"""The server's life, from loading the models to the exit status."""

import asyncio
import signal
import socket
from importlib import import_module

from mlx_driver.commands.serve.pool import Pool
from mlx_driver.utils.log import note


async def serve(bound: socket.socket, pool: Pool, key: str, origins: list[str]) -> int:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(number: int) -> None:
        if not stopped.done():
            stopped.set_result(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    loading = asyncio.ensure_future(pool.preload())
    try:
        # The HTTP libraries are imported while the first driver starts.
        await asyncio.to_thread(import_module, "mlx_driver.commands.serve.listener")
        from mlx_driver.commands.serve.listener import Listener

        await asyncio.wait((loading, stopped), return_when=asyncio.FIRST_COMPLETED)
        if not stopped.done():
            loading.result()
            host, port = bound.getsockname()[:2]
            shown = f"[{host}]" if ":" in host else host
            note(f"serving {', '.join(pool.names)} at http://{shown}:{port}/v1")
            await Listener(pool, key, origins, stopped).serve([bound])
        return await stopped
    finally:
        loading.cancel()
        await pool.close()
