"""The pool and the tree, with made-up state that depends on every earlier key."""

import random

import numpy as np
import pytest

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import BLOCK, Layout
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.storage import first_seen
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.prefix_cache.tree import PrefixTree

LAYOUT = Layout(2, (2, 2), "float32")
WINDOW = 40


@pytest.fixture(params=["portable", "cpu"])
def new_pool(request):
    storage = Ops().storage
    if request.param == "cpu":
        storage = pytest.importorskip("mlx_driver.backends.device.cpu.ops").CpuOps(False).storage
    return lambda *windows: StatePool([(LAYOUT, each) for each in windows], storage, None)


def values(keys, start):
    running = np.cumsum((np.array(keys) + 3) * np.arange(1, len(keys) + 1))
    running = running.astype(np.float32).view(np.uint32)  # A GPU may flush subnormal floats.
    return np.broadcast_to(running[start:, None], (1, 2, len(keys) - start, 2)).copy()


def compute(state, keys):
    part = HostArray("float32", values(keys, state.length))
    state.append([part] * 2 * len(state.layers), len(keys) - state.length)


def check(state, keys):
    assert state.length == len(keys)
    for table in state.tables if keys else ():
        row = table.row(len(keys) - 1, len(keys), alone=True)
        assert row.is_run or not table.pool.storage.wants_runs
        count = len(keys) - row.first
        ((held, _),) = table.pool.storage.read(row.places, row.first % BLOCK, count)
        assert np.array_equal(held.data, values(keys, first_seen(len(keys) - 1, table.pool.window)))


@pytest.mark.parametrize("windows", [(None,), (None, WINDOW), (WINDOW,)])
def test_any_history_of_hits_forks_rollbacks_and_evictions_keeps_every_state_right(
    new_pool, windows
):
    rng, pool = random.Random(0), new_pool(*windows)
    tree, stored, running, hits = PrefixTree(pool), [[]], [], 0
    for _ in range(400):
        move = rng.choice(
            ["start", "grow", "grow", "fork", "draft", "store", "end", "evict", "rest"]
        )
        if move == "start" or not running:
            base = rng.choice(stored)
            keys = base[: rng.choice([len(base), rng.randint(0, len(base))])]
            state = tree.find(np.array(keys, np.int64))
            running.append((state, keys[: state.length]))
            hits += state.length > 0
        state, keys = running[index := rng.randrange(len(running))]
        if move == "grow":
            keys += rng.choices(range(3), k=rng.choice([1, 2, 31, 32, 70]))
            compute(state, keys)
        elif move == "fork":
            running.append((state.fork(), list(keys)))
        elif move == "draft":
            compute(state, keys + [9] * rng.randint(1, 40))
            state.rewind(len(keys))
        elif move == "store":
            tree.store(np.array(keys, np.int64), state, {len(keys): {}})
            stored.append(list(keys))
            state.slide(max(len(keys) - 1, 0))
        elif move == "end" or len(running) > 6:
            del running[index]
        elif move == "evict":
            tree.evict(rng.choice([1, 5000]))
        elif move == "rest":
            pool.shrink()
        for each in rng.sample(running, min(len(running), 2)):
            if each[0].earliest <= first_seen(max(len(each[1]) - 1, 0), WINDOW):
                check(*each)
    assert hits > 10
    running = state = each = None
    assert pool.running_bytes == 0
    while tree.evict(1 << 30):
        pass
    assert (pool.live_bytes, tree.own_bytes, len(tree)) == (0, 0, 0)


def test_hits_and_forks_copy_at_most_one_block_and_a_next_turn_none(new_pool, monkeypatch):
    pool, keys, copied = new_pool(None), list(range(1000)), []
    tree, storage = PrefixTree(pool), pool.groups[0].storage
    compute(state := pool.new_state(), keys)
    tree.store(np.array(keys), state, {})
    copy = storage.copy
    monkeypatch.setattr(storage, "copy", lambda a, b: (copied.append(len(a)), copy(a, b)))
    state = None
    compute(turn := tree.find(np.array(keys)), [*keys, 5])
    assert copied == []
    branches = [tree.find(np.array(keys[:900])) for _ in range(8)] + [turn.fork()]
    for branch in branches:
        compute(branch, [*keys[: branch.length], 7, 7])
    assert copied == [1] * 9
    assert pool.groups[0].live == 1000 // BLOCK + 1 + 9


def test_windows_are_kept_whole_until_pressure_and_then_where_prompts_resume(new_pool):
    pool, keys = new_pool(None, WINDOW), np.arange(1000)
    compute(state := pool.new_state(), keys.tolist())
    (tree := PrefixTree(pool)).store(keys, state, {300: {}, 1000: {}})
    state = None
    assert tree.find(keys[:777]).length == 777
    assert tree.evict(1) and tree.evict(1)
    assert [tree.find(keys[:at]).length for at in (299, 777, 1000)] == [0, 300, 1000]
    assert tree.find(keys, whole=True).length == 0
    assert pool.groups[1].live <= 6


def test_an_idle_pool_gives_back_what_no_block_takes(new_pool):
    pool = new_pool(None)
    compute(large := pool.new_state(), [1] * 20_000)
    compute(small := pool.new_state(), keys := list(range(100)))
    full, large = pool.allocated_bytes, None
    pool.shrink()
    assert (pool.allocated_bytes < full / 10, large) == (True, None)
    check(small, keys)
