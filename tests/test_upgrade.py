"""What release 0.1.0 stored, or any other code, hits wherever its numbers are still right."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mlx_driver.backends.prefix_cache import format
from tests.conftest import PATHS
from tests.host import Host, assistant, system, user

# Each model, a cache file and a --cache-dir folder, all written by that release on an x86 CPU.
STORED = Path(__file__).parent / "fixtures" / "release-0.1.0.tar.xz"
TALK = [
    system("You guard the gate. Answer briefly, and be polite to everyone. " * 5),
    user("Who goes there?"),
]


@pytest.fixture(params=["sliding", "hybrid"])
def stored(request, tmp_path):
    shutil.unpack_archive(STORED, tmp_path, filter="data")
    return tmp_path / request.param


def first_scores(host, fields=None):
    answer = host.chat(TALK, fields, max_tokens=1, logprobs=5)
    return answer, [entry["logprob"] for entry in answer.logprobs[0]["top"]]


@PATHS
def test_a_released_file_and_folder_hit_whole_and_are_left_as_they_are(stored, path):
    file, folder = stored / "talk.cache", ("--cache-dir", stored / "folder")
    before = file.read_bytes()
    with Host(stored / "model", *path, "--cache-memory", "0") as host:
        warm, scores = first_scores(host, {"cache_path": str(file)})
        cold = first_scores(host)[1]
        whole = host.ask("tokenize", messages=TALK).result["token_count"]
    assert (warm.cache_loaded, warm.cached_tokens, file.read_bytes()) == (True, whole, before)
    assert scores == pytest.approx(cold, abs=0.3)
    longer = [*TALK, assistant("Nobody."), user("Really?")]
    with Host(stored / "model", *path, *folder) as host:
        warm, scores = first_scores(host)
        host.chat(longer)
    assert (warm.cached_tokens, scores) == (warm.prompt_tokens - 1, pytest.approx(cold, abs=0.3))
    with Host(stored / "model", *path, *folder) as host:  # New files continue the old ones.
        again = host.chat(longer)
    assert again.cached_tokens == again.prompt_tokens - 1
    assert "not using the cache" not in host.stderr


def reverse_values(path):
    """An intact file, as code with a fault in its attention would have written it."""
    with format.Reader(path) as reader:
        header, contents = reader.header, []
        for block in header.blocks:
            arrays = reader.read(block)
            if block.kind == "span":
                name = list(arrays)[-1]
                arrays[name] = arrays[name]._replace(data=np.flip(arrays[name].data, axis=3))
            contents.append(format.Content(block.kind, block.start, block.stop, arrays))
    with path.open("wb") as file:
        format.write(file, header.fingerprint, header.address, header.keys, contents)


def test_stored_state_that_this_version_would_not_compute_is_not_used(stored):
    for path in [stored / "talk.cache", *stored.rglob("*.span")]:
        reverse_values(path)
    with Host(stored / "model", "--stock-ops", "--cache-dir", stored / "folder") as host:
        answer, scores = first_scores(host, {"cache_path": str(stored / "talk.cache")})
    with Host(stored / "model", "--stock-ops") as cold:
        assert scores == first_scores(cold)[1]
    assert (answer.cache_loaded, answer.cached_tokens) == (False, 0)
    assert host.stderr.count("this version computes other") == 2
