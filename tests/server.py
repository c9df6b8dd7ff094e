"""`mlx-driver serve` in a subprocess, on a free port of the loopback interface."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time

import anthropic
import openai
import psutil

from tests.host import TIMEOUT


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, *arguments, env=None, preamble="pass"):
        start = f"{preamble}; from mlx_driver.cli import main; main()"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, "serve", *map(str, arguments), "--port=0"],
            stderr=self._log,
            env=os.environ | {"MLX_DRIVER_API_KEY": ""} | (env or {}),
        )
        eventually(lambda: "/v1\n" in self.stderr or self.process.poll() is not None)
        found = re.search(r" at (http://127.0.0.1:(\d+))/v1", self.stderr)
        assert found, self.stderr
        self.url, self.port = found[1], int(found[2])
        # Strict validation holds every response and every event to the official types.
        settings = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **settings,
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **settings
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(TIMEOUT)
        assert "Traceback" not in self.stderr, self.stderr

    @property
    def stderr(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    @property
    def drivers(self):
        """The running drivers, by their models' names."""
        children = psutil.Process(self.process.pid).children()
        return {child.cmdline()[-1]: child for child in children}

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The status and the JSON of a response."""
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        answer = response.status, json.loads(response.read())
        connection.close()
        return answer
