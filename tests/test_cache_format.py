"""Cache files and fingerprints, without a driver around them."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from mlx_driver.backends.prefix_cache import fingerprint as fingerprints
from mlx_driver.backends.prefix_cache import writer as writers
from mlx_driver.backends.prefix_cache.fingerprint import fingerprint, same_model
from mlx_driver.backends.prefix_cache.format import Reader
from mlx_driver.backends.prefix_cache.host_files import MAX_CHECKPOINTS, HostFiles
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import replacing
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings
from tests.prefixes import checked_length, flip, keys_of, prefix_for

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.cache"
KEYS = keys_of(range(100, 118), [-(1 << 62), -5])
WRITER = Writer()


def files(anywhere=False, identity="model-code"):
    return HostFiles(lambda: identity, WRITER, anywhere)


def write(path, prefix, offsets=(), using=None, **more):
    hashes = [hashlib.sha256(prefix.keys[:at].astype("<i4")).hexdigest() for at in offsets]
    outcome = []
    (using or files()).write(path, prefix, list(offsets), hashes, outcome.append, **more)
    WRITER.close()
    (error,) = outcome
    return error


@pytest.fixture
def cache(tmp_path):
    assert write(tmp_path / "cache", prefix_for(KEYS, [7, 20]), [7, 18]) is None
    return tmp_path / "cache"


def test_the_stored_fixture_is_what_is_written_today_and_reads_back(cache):
    assert cache.read_bytes() == FIXTURE.read_bytes(), "a new layout needs a new VERSION"
    found = files().read(FIXTURE, KEYS, 0)
    assert checked_length(found.prefix, KEYS) == 20
    assert list(found.prefix.checkpoints) == [20]


@pytest.mark.parametrize(
    ("anywhere", "shared", "have", "expected"),
    [(True, 19, 0, 19), (True, 19, 5, 19), (True, 9, 9, 0), (False, 19, 3, 7), (False, 6, 0, 0)],
)
def test_only_the_matching_prefix_is_taken(cache, anywhere, shared, have, expected):
    keys = keys_of(KEYS[:shared], [1, 2, 3])
    found = files(anywhere).read(cache, keys, have)
    assert found.usable
    assert checked_length(found.prefix, keys, have) == expected


def test_every_flipped_byte_and_every_truncation_is_a_miss_with_one_line(tmp_path, capsys):
    path = tmp_path / "cache"
    write(path, prefix_for(KEYS[:3], [3], span=2))
    whole = path.read_bytes()
    for position in range(len(whole)):
        flip(path, position)
        assert not files().read(path, KEYS, 0).usable, position
        path.write_bytes(whole[:position])
        assert not files().read(path, KEYS, 0).usable, position
        path.write_bytes(whole)
    assert len(capsys.readouterr().err.splitlines()) == 2 * len(whole)
    assert files().read(path, KEYS, 0).usable


def test_data_that_is_not_needed_is_not_read(cache):
    flip(cache, 50)
    assert checked_length(files().read(cache, KEYS, 16).prefix, KEYS, 16) == 20
    assert not files().read(cache, KEYS, 15).usable


def test_repair_reaches_the_longest_matching_hash_and_is_tried_once(cache):
    cache.write_bytes(b"an older driver's tensors")
    own, other = files(), keys_of(KEYS[:10], range(20))
    assert own.read(cache, KEYS[:2], 0, KEYS).repair.sidecar.prefix_offsets == [7, 18]
    assert own.read(cache, other, 0, other[1:]).repair is None
    repair = own.read(cache, other, 0, other).repair
    assert repair.sidecar.token_count == 7
    assert write(cache, replace(prefix_for(KEYS), spans=[]), using=own, replaces=repair.replaces)
    assert own.read(cache, other, 0, other).repair is None


def test_a_repair_does_not_bring_back_what_the_host_deleted(cache):
    flip(cache, -1)
    repair = files().read(cache, KEYS, 0, KEYS).repair
    for path in cache.parent.iterdir():
        path.unlink()
    assert write(cache, prefix_for(KEYS[:18], [18]), replaces=repair.replaces) is None
    assert not list(cache.parent.iterdir())


def test_an_upgrade_repairs_a_file_but_another_model_leaves_it_alone(cache):
    upgraded = files(identity="model-newer").read(cache, KEYS, 0, KEYS)
    other = files(identity="other-code").read(cache, KEYS, 0, KEYS)
    assert (upgraded.usable, bool(upgraded.repair)) == (False, True)
    assert (other.usable, bool(other.repair)) == (False, False)


def test_a_file_inherits_only_the_checkpoints_of_its_base_that_match(cache):
    keys = keys_of(KEYS[:19], range(30))
    write(cache, prefix_for(keys, [49]), base=cache)
    assert checked_length(files().read(cache, keys[:48], 0).prefix, keys) == 7


def test_checkpoints_are_capped_keeping_the_first_the_listed_and_the_latest(tmp_path):
    write(tmp_path / "cache", prefix_for(KEYS, range(1, 21)), [8])
    with Reader(tmp_path / "cache") as reader:
        kept = [block.stop for block in reader.blocks("checkpoint")]
    assert len(kept) == MAX_CHECKPOINTS
    assert {1, 2, 8, 19, 20} <= set(kept)


@pytest.mark.parametrize("name", ["fifo", "folder", "notes", "link", "lone", "no/x", "x/", "a\0b"])
def test_paths_that_are_not_caches_are_misses_and_are_never_overwritten(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    os.mkfifo(tmp_path / "fifo.meta.json")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder.meta.json").write_text('{"token_count": 3}')
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "lone.meta.json").write_text('{"title": "mine"}')
    (tmp_path / "link").symlink_to("notes")
    before, path = sorted(tmp_path.iterdir()), f"{tmp_path}/{name}"
    assert not files().read(path, KEYS, 0, KEYS).usable
    with pytest.raises(DriverError):
        files().check_target(path)
    assert isinstance(write(path, prefix_for(KEYS)), DriverError)
    assert sorted(tmp_path.iterdir()) == before
    assert (tmp_path / "notes").read_text() == "mine"


def test_writers_that_are_killed_leave_one_draft_which_the_next_write_removes(tmp_path):
    code = (
        "import os, pathlib, sys; from mlx_driver.utils.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    for name in "abc":
        assert subprocess.run([sys.executable, "-c", code, tmp_path / name]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 1
    with replacing(tmp_path / "d") as outer, replacing(tmp_path / "e") as inner:
        outer.write(b"d")
        inner.write(b"e")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"d": "d", "e": "e"}


def test_a_stalled_writer_drops_old_optional_work_and_never_required_work():
    writer, ran, started, disk = Writer(), [], threading.Event(), threading.Event()
    writer.submit(lambda: (started.set(), disk.wait()))
    started.wait()
    writer.submit(lambda: 1 / 0)
    writer.submit(lambda: ran.append("required"))
    for number in range(20):
        writer.submit(lambda n=number: ran.append(n), writers.MAX_BYTES, optional=True)
    disk.set()
    writer.close()
    assert ran == ["required", 18, 19]


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(fingerprints, "SETTLED_NS", 0)
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def identify(model, **settings):
    fingerprints._hashes.cache_clear()  # As in a new process.
    return fingerprint(Checkpoint.resolve(str(model)), Settings(**settings), "ops")


def change_one_weight(model):
    path = model / "model.safetensors"
    before = path.stat()
    flip(path, before.st_size // 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_fingerprint_follows_content_and_settings_but_not_location(model, tiny):
    first = identify(model)
    assert identify(tiny("llama")) == first
    others = [identify(model, dtype="float16"), identify(model, kv_bits=8)]
    change_one_weight(model)
    others.append(identify(model))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 500}))
    others.append(identify(model))
    assert len(set(others)) == 4
    assert not any(same_model(first, other) for other in others)


def test_a_later_start_does_not_read_the_weights_again(model, monkeypatch):
    first = identify(model)
    monkeypatch.setattr(fingerprints, "_hash_file", pytest.fail)
    assert identify(model) == first


def test_weights_that_change_after_loading_match_no_other_run(model):
    loaded = Checkpoint.resolve(str(model))
    change_one_weight(model)
    assert fingerprint(loaded, Settings(), "ops") != identify(model)
