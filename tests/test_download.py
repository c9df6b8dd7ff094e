"""Hub models, from a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

from mlx_driver.backends.model.admission import admit_drafter, admit_model
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size
from tests.host import Host

REPO, COMMIT, WEIGHTS = "owner/model", "c" * 40, "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    """Its statuses and headers are those that huggingface_hub's source looks for."""

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        hub.seen.append(name)
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if name in hub.files and hub.gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif name in hub.files and name not in hub.withheld:
            body = hub.files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif path in (f"/api/models/{REPO}/revision/{each}" for each in ("main", "v1")):
            body = json.dumps({"id": REPO, "sha": COMMIT}).encode()
        elif path == f"/api/models/{REPO}/tree/{COMMIT}":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                | hub.listed.get(name, {})
                for name, data in hub.files.items()
            ]
            body = json.dumps(tree).encode()
        elif path == f"/api/models/{REPO}/xet-read-token/{COMMIT}":
            headers = {
                "X-Xet-Cas-Url": hub.xet_store,
                "X-Xet-Access-Token": "token",
                "X-Xet-Token-Expiration": int(time.time()) + 3600,
            }
        elif path.startswith(f"/api/models/{REPO}/revision/"):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        else:
            status, headers = (404, {}) if REPO in path else (401, {"X-Error-Code": "RepoNotFound"})
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and name in hub.stalled:
            self.wfile.write(body[:1000])
            self.rfile.read()  # Until the client goes away.
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        own = {path.name: path.read_bytes() for path in tiny("llama").iterdir()}
        own |= {"pytorch_model.bin": b"unwanted", "onnx/config.json": b"unwanted"}
        server.files = own | {f"small/{name}": data for name, data in own.items()}
        server.seen, server.listed, server.gated = [], {}, False
        server.withheld, server.stalled = set(), set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in {
            "ENDPOINT": (endpoint := server.env["HF_ENDPOINT"]),
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": server.env["HF_HUB_CACHE"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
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


def resolve(repo=REPO, admit=admit_model, **settings):
    """What a driver does first, in this process."""
    chosen = Settings(repo, **settings)
    return Checkpoint.resolve(
        repo, chosen.revision, chosen.subfolder, admit=lambda *found: admit(chosen, *found)
    )


def refusal(hub, *arguments, **settings):
    with pytest.raises(DriverError) as caught:
        resolve(*arguments, **settings)
    assert WEIGHTS not in hub.seen
    return str(caught.value)


def edit_config(hub, **changes):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()


def test_a_download_over_xet_reports_progress_and_nothing_else(hub, tmp_path):
    pytest.importorskip("hf_xet")
    hub.xet_store, data = f"local://{tmp_path / 'store'}", hub.files[WEIGHTS]
    upload = (
        "import hf_xet as xet, sys\n"
        f"with xet.XetSession().new_upload_commit(endpoint={hub.xet_store!r}) as commit:\n"
        "    file = commit.start_upload_bytes(sys.stdin.buffer.read())\n"
        "print(file.result().xet_info.hash)"
    )
    # In a process of its own, since the store is locked for as long as its writer lives.
    stored = subprocess.check_output(
        [sys.executable, "-c", upload], input=data, env=os.environ | hub.env
    )
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    hub.listed[WEIGHTS] = {"xetHash": stored.decode().strip(), "lfs": lfs}
    hub.env["HF_HUB_DISABLE_XET"] = "0"
    ready, stderr, fetched = start(hub)
    assert (ready.type, WEIGHTS in fetched) == ("done", False)
    counts = [(e["done"], e["total"]) for e in ready.events if e.get("stage") == "download"]
    assert counts == sorted(counts)
    assert counts[-1] == (len(data), len(data))
    assert all(line.startswith("mlx-driver: downloading") for line in stderr.splitlines())


def test_a_killed_download_fetches_what_it_lacks_and_leaves_no_partial_file(hub, tmp_path):
    hub.stalled = {WEIGHTS}
    with Host(REPO, env=hub.env) as host:
        while hub.seen.count(WEIGHTS) < 2:  # The HEAD, then the GET.
            assert host.process.poll() is None
            time.sleep(0.02)
        host.process.kill()
    assert list(tmp_path.rglob("*.incomplete"))
    hub.stalled, hub.seen = set(), []
    folder = resolve().folder
    assert set(hub.seen) & hub.files.keys() == {WEIGHTS}
    assert (folder / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert not list(tmp_path.rglob("*.incomplete"))
    (folder / "chat_template.jinja").unlink()
    assert (resolve().folder / "chat_template.jinja").is_file()


def test_offline_a_partial_or_absent_model_says_so(hub, monkeypatch):
    hub.withheld = {WEIGHTS}
    with pytest.raises(DriverError, match=f"cannot download {WEIGHTS}"):
        resolve()
    hub.seen.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for repo in (REPO, "owner/other"):
        assert "not whole in the cache, and HF_HUB_OFFLINE" in refusal(hub, repo)
    assert not hub.seen


def test_an_unreachable_hub_is_named(hub):
    hub.shutdown()
    hub.server_close()
    assert f"{hub.env['HF_ENDPOINT']} did not supply it" in refusal(hub)


def test_an_unknown_or_gated_model_says_what_to_do(hub):
    assert "check the name" in refusal(hub, "owner/typo")
    assert "Revision Not Found" in refusal(hub, revision="typo")
    assert "has no typo/config.json: choose a --subfolder (small)" in refusal(hub, subfolder="typo")
    hub.gated = True
    assert f"gated: ask for access at {hub.env['HF_ENDPOINT']}/{REPO}" in refusal(hub)


@pytest.mark.parametrize("kept", [[], ["config.json"]])
def test_a_gguf_repository_says_so(hub, kept):
    hub.files = {name: hub.files[name] for name in kept} | {"Q4/model-Q4_K_M.gguf": b"GGUF"}
    assert "GGUF format" in refusal(hub)


def test_a_model_that_cannot_fit_is_one_line_with_both_sizes_and_no_download(hub):
    hub.listed[WEIGHTS] = {"size": 3 << 30}
    ready, stderr, fetched = start(hub, "--memory", "1G")
    assert "take 3.0 GiB, and --memory allows 1.0 GiB" in ready.error
    assert (len(stderr.splitlines()), WEIGHTS in fetched) == (1, False)
    assert "take 3.0 GiB" in refusal(hub, admit=admit_drafter, memory=1 << 30)


def test_the_device_and_the_disk_bound_a_download_and_a_cast_counts(hub, monkeypatch):
    size = len(hub.files[WEIGHTS])
    monkeypatch.setattr("mlx_driver.backends.device.memory._installed", lambda: size * 3 // 4)
    assert f"take {format_size(size)}, and this device has" in refusal(hub)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size // 2))
        with pytest.raises(DriverError, match=f"needs {format_size(size)} of disk"):
            resolve(dtype="float16")
    assert resolve(dtype="float16").weight_files


@pytest.mark.parametrize(
    ("cause", "changes", "settings"),
    [
        ("mlx-lm does not support", {"model_type": "unheard"}, {}),
        ("mlx-vlm does not support", {"model_type": "unheard", "vision_config": {"a": 1}}, {}),
        ("--trust-remote-code", {"model_file": "own.py"}, {}),
        ("bitsandbytes", {"quantization_config": {"quant_method": "bitsandbytes"}}, {}),
        ("hidden_size is the text", {"hidden_size": "64"}, {}),
        ("no such adapter folder", {}, {"adapter": "typo"}),
        ("cannot be sharded", {"vision_config": {"a": 1}}, {"shards": 2}),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, cause, changes, settings):
    edit_config(hub, **changes)
    assert cause in refusal(hub, **settings)


def test_a_model_with_no_tokenizer_is_refused_before_its_weights(hub):
    del hub.files["tokenizer.json"]
    assert "tokenizer" in refusal(hub)


def test_a_sentence_transformers_model_comes_with_its_modules(hub):
    edit_config(hub, model_type="bert")
    paths = ["", "1_Pooling", "2_Dense", "3_Normalize"]
    own = {"modules.json": json.dumps([{"path": path} for path in paths]).encode()}
    names = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    own |= dict.fromkeys([*names, "sentence_bert_config.json"], b"{}")
    hub.files |= own | {"2_Dense/pytorch_model.bin": b"unwanted"}
    folder = resolve().folder
    assert {name: (folder / name).read_bytes() for name in own} == own
    assert not [name for name in hub.seen if name.endswith(".bin") or name.startswith("onnx")]
    (folder / names[0]).unlink()
    assert (resolve().folder / names[0]).is_file()
