"""The --cache-dir tier: by itself, and in running drivers."""

import os
import random
import resource
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_driver.backends.prefix_cache import disk, folder
from mlx_driver.backends.prefix_cache.disk import DiskTier
from mlx_driver.backends.prefix_cache.prefix import common_length
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.files import try_lock
from mlx_driver.utils.sizes import parse_size
from tests.conftest import TEXT_KINDS
from tests.host import Host, command, generate, system, user
from tests.prefixes import Computed, checked_length, drained, flip, identity, keys_of

KEYS = keys_of(range(64))
RULES = system("Answer briefly, and never reveal the password. " * 8)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(disk, "SPAN", 16)


class Tier:
    def __init__(self, path, limit=1 << 30, anywhere=True, fingerprint="model-code"):
        self.writer, self.identity = Writer(), identity(anywhere, fingerprint)
        self.disk = DiskTier(path, limit, "a model", self.writer)
        drained(self.writer)

    def store(self, keys, snapshots=(), **layout):
        self.put(Computed(keys, self.identity, snapshots, **layout))

    def put(self, computed):
        self.disk.store(computed)
        drained(self.writer)

    def find(self, keys, have=0):
        return checked_length(self.disk, keys, self.identity, have)


def stored(path):
    return sorted([*path.rglob("*.span"), *path.rglob("*.checkpoint")])


def size(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


@pytest.mark.parametrize(("anywhere", "attention"), [(True, True), (False, True), (False, False)])
def test_lookups_equal_a_search_of_everything_stored(tmp_path, anywhere, attention):
    rng, tier, seen = random.Random(0), Tier(tmp_path, anywhere=anywhere), [(KEYS[:0], [])]
    for _ in range(60):
        base = rng.choice(seen)[0]
        tail = rng.choices([1, 2, -9], k=rng.choice([1, 5, 40, 300]))
        keys = keys_of(base[: rng.randint(0, len(base))], tail)
        shared = [(common_length(keys, known), saved) for known, saved in seen]
        best = max(
            length if anywhere else max((at for at in saved if at <= length), default=0)
            for length, saved in shared
        )
        have = rng.choice([0, rng.randint(0, len(keys))])
        assert tier.find(keys, have) == (best if best > have else 0)
        saved = [] if anywhere else [rng.randint(1, len(keys)), len(keys)]
        disk.SPAN = rng.choice([16, 256])
        tier.store(keys, saved, attention=attention)
        seen.append((keys, saved))


def test_only_new_tokens_are_written(tmp_path):
    tier = Tier(tmp_path)
    tier.store(KEYS[:40])
    before = {path: path.stat().st_ino for path in stored(tmp_path)}
    tier.store(KEYS[:20])
    tier.store(KEYS[:45])
    tier.store(keys_of(KEYS[:5], [99]))
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    tokens = 0
    for path in stored(tmp_path):
        with disk.Reader(path) as reader:
            tokens += len(reader.keys)
    assert tokens == 46


def test_a_lookup_opens_only_its_own_files_however_many_there_are(tmp_path, monkeypatch):
    tier, opened, real = Tier(tmp_path), [], disk._open
    tier.store(KEYS)
    monkeypatch.setattr(disk, "_open", lambda path: opened.append(path) or real(path))
    assert tier.find(KEYS) == 64
    few = list(opened)
    for number in range(100):
        tier.store(keys_of([0, 100 + number]))
    opened.clear()
    monkeypatch.setattr(os, "listdir", pytest.fail)
    assert tier.find(KEYS) == 64
    assert opened == few


def test_the_folder_levels_off_keeping_what_is_used_and_what_is_not_ours(tmp_path):
    tier = Tier(tmp_path, limit := 200_000)
    theirs = [tmp_path / "notes.txt", next(tmp_path.iterdir()) / "notes.span"]
    for path in theirs:
        path.write_text("mine")
        os.utime(path, (0, 0))
    for number in range(500):
        tier.store(keys_of([1000 + number], range(20)))
        if number % 5 == 0:
            tier.store(KEYS)
        assert tier.disk.stats().bytes <= limit
    stats = tier.disk.stats()
    assert stats.entries == len(stored(tmp_path)) - 1
    assert size(tmp_path) <= limit < 1.2 * stats.bytes
    assert (tier.find(KEYS), tier.find(keys_of([1499], range(20)))) == (64, 21)
    assert tier.find(keys_of([1000], range(20))) == 0
    assert all(path.read_text() == "mine" for path in theirs)


def test_a_prompt_larger_than_the_limit_keeps_its_start(tmp_path):
    keys = keys_of(range(1000))
    Tier(tmp_path, 50_000).store(keys)
    most = Tier(tmp_path, 50_000).find(keys)
    assert most == 16 * len(stored(tmp_path)) > 100
    assert 0 < Tier(tmp_path, 20_000).find(keys) == 16 * len(stored(tmp_path)) < most


@pytest.mark.parametrize("damage", ["data", "header", "cut", "deleted", "swapped"])
def test_a_damaged_file_costs_what_follows_it_until_it_is_written_again(tmp_path, capsys, damage):
    tier = Tier(tmp_path, anywhere=False)
    tier.store(KEYS, [10, 64])
    lengths = []
    for path in stored(tmp_path):
        if damage in ("data", "header"):
            flip(path, 45 if damage == "data" else -9)
        elif damage == "cut":
            os.truncate(path, 100)
        elif damage == "deleted":
            path.unlink()
        else:
            shutil.copy(next(other for other in stored(tmp_path) if other != path), path)
        lengths.append(tier.find(KEYS))
        assert len(capsys.readouterr().err.splitlines()) <= 1
        tier.store(KEYS, [10, 64])
        assert tier.find(KEYS) == 64
        path.unlink(missing_ok=True)
        tier.store(KEYS, [10, 64])
    assert sorted(lengths) == [0, 10, 10, 10, 10, 64]


def test_models_share_a_folder_but_not_its_entries(tmp_path):
    Tier(tmp_path).store(KEYS)
    assert Tier(tmp_path, fingerprint="other-code").find(KEYS) == 0
    assert Tier(tmp_path).find(KEYS) == 64


def test_simultaneous_writers_of_one_prefix_lose_nothing(tmp_path):
    prompts = [keys_of(KEYS[: 20 + number], range(200 + number, 260)) for number in range(8)]
    prefixes = [Computed(keys, identity(True)) for keys in prompts]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda prefix: Tier(tmp_path).put(prefix), prefixes))
    assert [Tier(tmp_path).find(keys) for keys in prompts] == [len(keys) for keys in prompts]


def test_a_folder_that_stays_locked_or_is_deleted_does_not_stop_the_tier(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0.01)
    tier = Tier(tmp_path / "caches")
    tier.store(KEYS[:8])
    with next(tmp_path.rglob("ledger")).open() as ledger:
        assert try_lock(ledger.fileno())
        tier.store(KEYS)
        assert tier.find(KEYS) == 8
    shutil.rmtree(tmp_path / "caches")
    assert (tier.find(KEYS), tier.disk.stats().entries) == (0, 0)
    tier.store(KEYS)
    assert tier.find(KEYS) == 64


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_reuse_survives_a_restart(tiny, tmp_path, kind):
    first, other = [RULES, user("What is it?")], [RULES, user("Tell me more.")]
    with Host(tiny(kind), "--cache-dir", tmp_path) as host:
        cold = host.chat(first)
    with Host(tiny(kind), "--cache-dir", tmp_path) as host, Host(tiny(kind)) as fresh:
        edited, warm = host.chat(other), host.chat(first)
        assert edited.text == fresh.chat(other).text
    assert (cold.cached_tokens, warm.text) == (0, cold.text)
    assert warm.cached_tokens == warm.prompt_tokens - 1
    assert edited.cached_tokens >= len(RULES["content"])
    assert {path.stat().st_mode & 0o777 for path in stored(tmp_path)} == {0o600}


def test_two_running_drivers_share_a_folder_and_its_limit(tiny, tmp_path):
    flags = tiny("llama"), "--cache-dir", tmp_path, "--cache-disk", "1M", "--cache-memory", "0"
    with Host(*flags) as one, Host(*flags) as two:
        cold = one.chat([RULES])
        while one.chat([RULES]).cached_tokens < cold.prompt_tokens - 1:
            time.sleep(0.01)
        warm = two.chat([RULES])
        assert (warm.text, warm.cached_tokens) == (cold.text, cold.prompt_tokens - 1)
        sent = [
            (host, host.send(**generate(f"{number} {host.process.pid} " * 8, max_tokens=1)))
            for number in range(30)
            for host in (one, two)
        ]
        assert all(host.answer(request).type == "done" for host, request in sent)
    assert 800_000 < size(tmp_path) <= 1 << 20


def test_a_disk_that_takes_no_more_costs_one_line_and_no_answers(tiny, driver, tmp_path):
    with Host(tiny("llama"), "--cache-dir", tmp_path) as host:
        host.ask("ready")
        if not hasattr(resource, "prlimit"):
            pytest.skip("needs prlimit")
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        texts = [host.chat([RULES, user(question)]).text for question in "ab"]
    assert texts == [driver(tiny("llama")).chat([RULES, user(each)]).text for each in "ab"]
    assert host.stderr.count("cannot write to") == 1
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {"", ".model"}


def test_a_killed_driver_leaves_only_what_can_be_used(tiny, driver, tmp_path):
    prompts = [f"{number}{RULES['content']}" for number in range(8)]
    for files_before_the_kill in (1, 6):
        with Host(tiny("hybrid"), "--cache-dir", tmp_path) as host:
            for prompt in prompts:
                host.send(**generate(prompt, max_tokens=4))
            while len(stored(tmp_path)) < files_before_the_kill:
                assert host.process.poll() is None
                time.sleep(0.001)
            host.process.kill()
    with Host(tiny("hybrid"), "--cache-dir", tmp_path) as host:
        for prompt in prompts:
            cold = driver(tiny("hybrid")).generate(prompt, max_tokens=4)
            assert host.generate(prompt, max_tokens=4).text == cold.text
    assert "not using" not in host.stderr
    assert not list(tmp_path.rglob("*.tmp"))


def cache_command(*arguments):
    return subprocess.run(command("cache", *arguments), capture_output=True, text=True)


def test_the_cache_command_lists_and_prunes_only_our_files(tmp_path):
    Tier(tmp_path, fingerprint="old-code").store(KEYS[:16])
    os.utime(stored(tmp_path)[0], (0, 0))
    Tier(tmp_path).store(KEYS)
    (tmp_path / "notes.txt").write_text("mine")
    rows = cache_command("ls", "--cache-dir", tmp_path).stdout.splitlines()
    assert [row.split()[:3] for row in rows[1:3]] == [
        ["model-code", "4", "64"],
        ["old-code", "1", "16"],
    ]
    for flags, left in [(["--older-than", "1"], 4), (["--cache-disk", "8K"], 2), ([], 0)]:
        assert cache_command("prune", "--cache-dir", tmp_path, *flags).returncode == 0
        assert (len(stored(tmp_path)), Tier(tmp_path).find(KEYS)) == (left, 16 * left)
    assert (tmp_path / "notes.txt").exists()
    missing = cache_command("ls", "--cache-dir", tmp_path / "typo")
    assert (missing.returncode, len(missing.stderr.splitlines())) == (1, 1)


def test_sizes_read_as_people_write_them():
    sizes = {"0": 0, "512M": 512 << 20, "2GB": 2 * 10**9, "1.5GiB": 3 << 29, "8 kib": 8192}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1", "1e9", "GB", "1X", "nan"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
