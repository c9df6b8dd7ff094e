"""Hub models, from a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.host import Host

REPO, COMMIT = "owner/model", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, urlparse(self.path).path
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        self.server.seen.append(name)
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if name in files and name not in self.server.withheld:
            body = files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif path in (f"/api/models/{REPO}/revision/{each}" for each in ("main", "v1")):
            body = json.dumps({"id": REPO, "sha": COMMIT}).encode()
        elif path == f"/api/models/{REPO}/tree/{COMMIT}":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            body = json.dumps(tree).encode()
        else:
            status = 404
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        own = {path.name: path.read_bytes() for path in tiny("llama").iterdir()}
        own |= {"pytorch_model.bin": b"unwanted", "onnx/config.json": b"unwanted"}
        server.files = own | {f"small/{name}": data for name, data in own.items()}
        server.seen, server.withheld = [], set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def start(hub, *flags, repo=REPO):
    """The answer to `ready`, the driver's stderr, and the files that it asked for."""
    hub.seen.clear()
    with Host(repo, *flags, env=hub.env) as host:
        ready = host.ask("ready")
    assert (host.process.returncode == 0) == (ready.type == "done")
    return ready, host.stderr, set(hub.seen) & hub.files.keys()


def test_a_subfolder_downloads_only_its_needed_files_then_starts_offline(hub, tiny):
    ready, stderr, fetched = start(hub, "--subfolder", "small", "--revision", "v1")
    assert ready.type == "done"
    assert fetched == {f"small/{path.name}" for path in tiny("llama").iterdir()}
    assert f"downloading {REPO}" in stderr
    ready, stderr, _ = start(hub, "--subfolder", "small", "--revision", "v1")
    assert (ready.type, stderr, hub.seen) == ("done", "", [])


def test_an_interrupted_download_fetches_what_it_lacks(hub, tmp_path):
    hub.withheld = {"model.safetensors"}
    assert "cannot download model.safetensors" in start(hub)[0].error
    hub.withheld = set()
    ready, _, fetched = start(hub)
    assert (ready.type, fetched) == ("done", {"model.safetensors"})
    next(tmp_path.rglob("chat_template.jinja")).unlink()
    assert start(hub)[2] == {"chat_template.jinja"}


def test_an_unknown_model_or_subfolder_is_one_line(hub):
    for cause, (ready, stderr, _) in {
        "owner/typo is not a folder here": start(hub, repo="owner/typo"),
        "has no typo/config.json": start(hub, "--subfolder", "typo"),
    }.items():
        assert cause in ready.error
        assert len(stderr.splitlines()) == 1
