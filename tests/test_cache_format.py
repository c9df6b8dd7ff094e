"""Cache files and fingerprints, without a driver around them."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache, save_prompt_cache

from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.job import Job
from mlx_driver.backends.prefix_cache import cache_file
from mlx_driver.backends.prefix_cache import fingerprint as fingerprints
from mlx_driver.backends.prefix_cache.cache_file import MAX_SNAPSHOTS, CacheFile
from mlx_driver.backends.prefix_cache.fingerprint import fingerprint
from mlx_driver.backends.prefix_cache.format import Reader
from mlx_driver.backends.prefix_cache.prefix import model_of
from mlx_driver.backends.prefix_cache.writer import MAX_OPTIONAL, Writer
from mlx_driver.handlers.host_files import HostFiles, Target, check_target, save
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import replacing
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings
from tests.prefixes import Computed, checked_length, drained, flip, identity, keys_of

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.cache"
KEYS = keys_of(range(100, 118), [-(1 << 62), -5])
RECURRENT = identity(anywhere=False)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(cache_file, "SPAN", 16)


def write(path, keys, snapshots=(), offsets=(), base=None):
    hashes = [hashlib.sha256(keys[:at].astype("<i4")).hexdigest() for at in offsets]
    save(Computed(keys, RECURRENT, snapshots), Target(str(path), list(offsets), hashes, base))


def opened(path, keys=KEYS, have=0, using=RECURRENT):
    checked_length(file := CacheFile(path), keys, using, have)
    return file


@pytest.fixture
def cache(tmp_path):
    write(tmp_path / "cache", KEYS, [7, 20], [7, 18])
    return tmp_path / "cache"


def test_the_stored_fixture_is_what_is_written_today_and_reads_back(cache):
    assert cache.read_bytes() == FIXTURE.read_bytes(), "a new layout needs a new VERSION"
    assert checked_length(CacheFile(FIXTURE), KEYS, RECURRENT) == 20


@pytest.mark.parametrize(
    ("anywhere", "shared", "have", "expected"),
    [(True, 19, 0, 19), (True, 19, 5, 19), (True, 9, 9, 0), (False, 19, 3, 7), (False, 6, 0, 0)],
)
def test_only_the_matching_prefix_is_taken(cache, anywhere, shared, have, expected):
    keys, file = keys_of(KEYS[:shared], [1, 2, 3]), CacheFile(cache)
    assert (checked_length(file, keys, identity(anywhere), have), file.usable) == (expected, True)


def test_every_flipped_byte_and_every_truncation_is_a_miss_with_one_line(tmp_path, capsys):
    path, cache_file.SPAN = tmp_path / "cache", 2
    write(path, KEYS[:3], [3])
    whole = path.read_bytes()
    for position in range(len(whole)):
        flip(path, position)
        assert not opened(path).usable, position
        path.write_bytes(whole[:position])
        assert not opened(path).usable, position
        path.write_bytes(whole)
    assert len(capsys.readouterr().err.splitlines()) == 2 * len(whole)
    assert opened(path).usable


def test_data_that_is_not_needed_is_not_read(cache):
    flip(cache, 50)
    assert checked_length(CacheFile(cache), KEYS, RECURRENT, 16) == 20
    assert not opened(cache, have=15).usable


class Repairs:
    def __init__(self):
        self.inbox, self.writer = Inbox(), Writer()
        self.files = HostFiles(self.inbox, self.writer)

    def job_for(self, path, keys):
        self.files.repair(CacheFile(path), Job(keys.tolist(), None, None))
        return next(iter(self.inbox.take(0)), None)


def test_repair_reaches_the_longest_matching_hash_and_is_tried_once(cache):
    cache.write_bytes(b"an older driver's tensors")
    other = keys_of(KEYS[:10], range(20))
    assert Repairs().job_for(cache, KEYS).export.resume_at == [7, 18]
    repairs = Repairs()
    assert repairs.job_for(cache, other[1:]) is None
    assert repairs.job_for(cache, other).prompt == KEYS[:7].tolist()
    assert repairs.job_for(cache, other) is None


def test_a_repair_does_not_bring_back_what_the_host_deleted(cache):
    flip(cache, -1)
    job = (repairs := Repairs()).job_for(cache, KEYS)
    for path in cache.parent.iterdir():
        path.unlink()
    job.export.deliver(Computed(KEYS[:18], RECURRENT, [18]))
    drained(repairs.writer)
    assert not list(cache.parent.iterdir())


def test_other_code_must_check_a_file_and_another_model_leaves_it_alone(cache):
    assert CacheFile(cache).find(KEYS, 0, RECURRENT).others == set()
    assert CacheFile(cache).find(KEYS, 0, identity(False, "model-newer")).others == {"model-code"}
    other = opened(cache, using=identity(False, "other-code"))
    assert (other.usable, other.spoilt) == (False, False)


def test_a_file_inherits_only_the_snapshots_of_its_base_that_match(cache):
    keys = keys_of(KEYS[:19], range(30))
    write(cache, keys, [49], base=opened(cache))
    assert checked_length(CacheFile(cache), keys[:48], RECURRENT) == 7


def test_snapshots_are_capped_keeping_the_first_the_listed_and_the_latest(tmp_path):
    write(tmp_path / "cache", KEYS, range(1, 21), [8])
    with Reader(tmp_path / "cache") as reader:
        kept = [block.stop for block in reader.blocks("checkpoint")]
    assert len(kept) == MAX_SNAPSHOTS
    assert {1, 2, 8, 19, 20} <= set(kept)


NOT_CACHES = ["fifo", "folder", "notes", "link", "lone", "data", "weights", "no/x", "x/", "a\0b"]


@pytest.mark.parametrize("name", NOT_CACHES)
def test_paths_that_are_not_caches_are_misses_and_are_never_overwritten(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    os.mkfifo(tmp_path / "fifo.meta.json")
    (tmp_path / "folder").mkdir()
    for each in ("notes", "data"):
        (tmp_path / each).write_text("mine")
    with (tmp_path / "weights").open("wb") as file:
        mx.save_safetensors(file, {"0.0": mx.zeros(3)})
    for each in ("folder", "data", "weights"):
        (tmp_path / f"{each}.meta.json").write_text('{"token_count": 3}')
    (tmp_path / "lone.meta.json").write_text('{"title": "mine", "token_count": 3}')
    (tmp_path / "link").symlink_to("notes")

    def content():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.iterdir()}

    before, path = content(), f"{tmp_path}/{name}"
    assert not opened(path).usable
    with pytest.raises(DriverError):
        write(path, KEYS)
    assert content() == before


def test_a_cache_of_mlx_lm_or_one_that_a_power_cut_emptied_may_be_replaced(cache, tmp_path):
    (layer := KVCache()).update_and_fetch(mx.zeros((1, 2, 8, 4)), mx.zeros((1, 2, 8, 4)))
    save_prompt_cache(theirs := str(tmp_path / "theirs.safetensors"), [layer])
    write(theirs, KEYS, [20])
    assert opened(theirs).usable
    for emptied in (cache, tmp_path / "cache.meta.json"):
        emptied.write_bytes(b"")
        write(cache, KEYS, [20])
        assert opened(cache).usable
    (tmp_path / "cache.meta.json").write_text('{"token_count": 3, "author": "me"}')
    with pytest.raises(DriverError, match=r"meta\.json exists"):
        check_target(str(cache))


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
    writer, ran = Writer(), []
    started, disk, last = (threading.Event() for _ in range(3))
    writer.submit(lambda: (started.set(), disk.wait()))
    started.wait()
    writer.submit(lambda: 1 / 0)
    writer.submit(lambda: ran.append("required"))
    for number in range(MAX_OPTIONAL + 19):
        writer.submit(lambda n=number: ran.append(n), optional=True)
    writer.submit(last.set, optional=True)
    disk.set()
    assert last.wait(60)
    assert ran == ["required", *range(20, MAX_OPTIONAL + 19)]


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
    assert model_of(first) not in map(model_of, others)


def test_a_later_start_does_not_read_the_weights_again(model, monkeypatch):
    first = identify(model)
    monkeypatch.setattr(fingerprints, "_hash_file", pytest.fail)
    assert identify(model) == first


def test_weights_that_change_after_loading_match_no_other_run(model):
    loaded = Checkpoint.resolve(str(model))
    change_one_weight(model)
    assert fingerprint(loaded, Settings(), "ops") != identify(model)
