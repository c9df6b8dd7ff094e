"""Ranks on loopback answer as one process does, and never hang or linger."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import mlx.core as mx
import psutil
import pytest

from mlx_driver.backends.distributed import ring_timer
from mlx_driver.backends.distributed.leader import LeadRecurrent, LeadRunner
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.utils.sizes import parse_size
from tests import oracle, tiny_models
from tests.host import Host, command, generate, system, user

TWO = ("--shards", "2")
SIZES = {"layers": 2, "vocab": 272}
CASES = pytest.mark.parametrize(
    ("kind", "path"),
    [("llama", ()), ("window", ("--stock-ops",)), ("recurrent", ())],
    ids=["llama", "window-lazy", "recurrent"],
)


def prompt_of(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """Of the architectures that mlx-lm can shard, one for each kind of state."""

    def variant(kind, **changes):
        folder = shutil.copytree(tiny(kind, **SIZES), tmp_path_factory.mktemp(kind) / "model")
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder, config

    layers = ["sliding_attention", "full_attention"]
    window, _ = variant("llama", sliding_window=16, layer_types=layers)
    recurrent, config = variant("hybrid", model_type="qwen3_5")
    weights = tiny_models._weights(config, 0, SIZES["vocab"])
    mx.save_safetensors(str(recurrent / "model.safetensors"), weights)
    return {"llama": tiny("llama", **SIZES), "window": window, "recurrent": recurrent}


def followers(host):
    ranks = psutil.Process(host.process.pid).children()
    assert ranks
    return ranks


def gone(process, seconds=20):
    """An orphan may stay a zombie where nothing reaps it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def patched(code):
    """Starts the driver with `code` run first, in rank 0."""
    script = f"{code}\nfrom mlx_driver.cli import main\nmain()"
    return lambda *arguments: [sys.executable, "-c", script, *map(str, arguments)]


def refusal(model, *flags, **options):
    with Host(model, *flags, **options) as host:
        answer = host.ask("ready")
        assert (answer.code, host.close()) == ("load_failed", 1)
        assert host.stderr == f"mlx-driver: {answer.error}\n"
    return answer.error


@CASES
def test_a_batch_on_two_ranks_equals_stock(driver, models, kind, path):
    host, prompts = driver(models[kind], *TWO, *path), [prompt_of(i, 3 + 90 * i) for i in range(4)]
    before = host.stats()["steps"]
    answers = host.together([generate(prompt, logprobs=0) for prompt in prompts])
    assert [a.tokens for a in answers] == [oracle.greedy(models[kind], p, 16) for p in prompts]
    assert host.stats()["steps"] - before < sum(answer.decode_steps for answer in answers)


@CASES
def test_cached_prefixes_are_gathered_and_divided_again(driver, models, kind, path):
    host, lead = driver(models[kind], *TWO, *path), prompt_of(10, 600)
    first = host.generate(lead, max_tokens=4, logprobs=0)
    # One continues the finished state, and the others start from the tree.
    for prompt in (lead + first.tokens + [65], [*lead, 66], lead + prompt_of(11, 700)):
        answer = host.generate(prompt, max_tokens=6, logprobs=0)
        assert answer.cached_tokens >= len(lead) - 1
        assert answer.tokens == oracle.greedy(models[kind], prompt, 6)


@CASES
def test_beams_and_samples_equal_one_process(driver, models, kind, path):
    for options in ({"num_beams": 3, "n": 3}, {"n": 3, "temperature": 1, "seed": 5}):
        whole, split = (
            driver(models[kind], *flags, *path).generate("fork", max_tokens=8, **options).candidates
            for flags in ((), TWO)
        )
        assert [each["text"] for each in split] == [each["text"] for each in whole]
        assert [each["score"] for each in split] == pytest.approx(
            [each["score"] for each in whole], abs=1e-3
        )


@pytest.mark.parametrize("kind", ["llama", "recurrent"])
def test_rejected_drafts_are_undone_on_every_rank(tiny, models, kind):
    drafter = ("--drafter", tiny("llama", **SIZES, seed=1), "--draft-block-size", 3)
    with Host(models[kind], *TWO, *drafter) as host:
        answer = host.generate(prompt := prompt_of(20, 30), logprobs=0)
    assert answer.draft_tokens > answer.accepted_tokens
    assert answer.tokens == oracle.greedy(models[kind], prompt, 16)


def test_a_cancelled_reply_leaves_the_ranks_in_step(driver, models):
    host, prompt = driver(models["llama"], *TWO), prompt_of(30, 20)
    endless = host.send(**generate("on and on", max_tokens=4000))
    host.until(endless, "text")
    other = host.send(**generate(prompt, logprobs=0))
    host.cancel(endless)
    assert host.answer(endless).finish_reason == "cancelled"
    assert host.answer(other).tokens == oracle.greedy(models["llama"], prompt, 16)


@pytest.mark.parametrize(("kind", "flags"), [("llama", ("--kv-bits", "8")), ("recurrent", ())])
def test_cache_files_serve_a_restart_and_other_layouts(driver, models, tmp_path, kind, flags):
    rules = system("Answer in one word. " * 20)
    fields = {"cache_path": str(tmp_path / "rules.cache")}
    first = driver(models[kind], *TWO, *flags)
    cold = first.chat([rules, user("Hello")])
    saved = first.ask("cache_prefill", messages=[rules], **fields)
    with Host(models[kind], *TWO, *flags) as host:
        warm = host.chat([rules, user("Hello")], fields)
    single = driver(models[kind], *flags).chat([rules, user("Hello")], fields)
    assert (warm.cache_loaded, warm.cached_tokens) == (True, saved.result["token_count"])
    whole = kind == "llama"  # Keys are stored for all heads, and recurrent state rank by rank.
    assert (single.cache_loaded, single.cached_tokens) == (whole, warm.cached_tokens * whole)
    assert (warm.text, single.text, cold.cached_tokens) == (cold.text, cold.text, 0)


def test_every_verb_of_recurrent_state_is_mirrored():
    verbs = {name for name, x in vars(RecurrentState).items() if callable(x) and name[0] != "_"}
    local = {"settle", "forget"}  # Each rank's own pass calls these.
    recorded = {"remember", "undo"}  # These do nothing unless the runner records.
    assert verbs - local - recorded <= vars(LeadRecurrent).keys()
    assert LeadRunner.records is False


def test_each_rank_holds_about_half_of_the_weights(driver, tiny, models):
    def resident(host):
        return [host.stats()["memory"]["process"], followers(host)[0].memory_info().rss]

    model = tiny("llama", hidden=1024, layers=4, heads=8)
    whole = (model / "model.safetensors").stat().st_size
    with Host(model, *TWO) as host:
        loaded, bare = resident(host), resident(driver(models["llama"], *TWO))
        reported = host.stderr.partition("2 ranks hold ")[2].partition(" of weights")[0]
    shares = [parse_size(text) / whole for text in reported.split(", ")]
    assert shares == pytest.approx([0.5, 0.5], abs=0.02)
    assert all(big - small < 0.75 * whole for big, small in zip(loaded, bare, strict=True))


def test_idle_ranks_listen_on_nothing_and_use_no_processor(driver, models):
    host, single = driver(models["llama"], *TWO), driver(models["llama"])
    assert host.generate("go").text == single.generate("go").text
    assert not psutil.Process(single.process.pid).net_connections()
    ranks = [psutil.Process(host.process.pid), *followers(host)]
    ring = [each for rank in ranks for each in rank.net_connections()]
    assert {(each.laddr.ip, each.status) for each in ring} == {("127.0.0.1", "ESTABLISHED")}
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1)
    assert [sum(rank.cpu_times()[:2]) for rank in ranks] == pytest.approx(before, abs=0.1)


IMPATIENT = (
    "from mlx_driver.backends.distributed import process_group\nprocess_group.MISSED_BEATS = {}"
)


@pytest.mark.parametrize(
    ("how", "cause"), [(signal.SIGKILL, "rank 1 died"), (signal.SIGSTOP, "rank 1 has not answered")]
)
def test_a_rank_lost_in_mid_reply_fails_every_request_and_the_driver(models, how, cause):
    with Host(models["llama"], *TWO, launch=patched(IMPATIENT.format(5))) as host:
        ids = [host.send(**generate(text, max_tokens=4000)) for text in ("one", "two")]
        host.until(ids[1], "text")
        (rank,) = followers(host)
        rank.send_signal(how)
        for answer in map(host.answer, ids):
            assert (answer.code, answer.error[: len(cause)]) == ("internal", cause)
        assert host.process.wait(30) == 1
        assert gone(rank) and cause in host.stderr and "Traceback" not in host.stderr


def test_a_rank_lost_while_idle_ends_the_driver(tiny):
    model = tiny("llama", layers=2, hidden=96, heads=6, kv_heads=3)
    with Host(model, "--shards", "3") as host:
        assert host.generate([65], max_tokens=4, logprobs=0).tokens == oracle.greedy(model, [65], 4)
        ranks = followers(host)
        ranks[1].kill()
        assert host.process.wait(30) == 1
        assert all(map(gone, ranks))


def test_no_rank_outlives_a_killed_driver(models):
    with Host(models["llama"], *TWO) as host:
        host.until(host.send(**generate("one", max_tokens=4000)), "text")
        (rank,) = followers(host)
        host.process.kill()
        assert gone(rank)


def test_a_rank_that_dies_as_the_ring_forms_is_an_error(models, tmp_path):
    timer = tmp_path / "timer.py"
    with open(ring_timer.__file__) as source:
        timer.write_text(source.read().replace("PATIENCE = 10", "PATIENCE = 1"))
    # The listener stands in for the dead rank's port, which spares the test MLX's retries.
    code = f"""
import psutil, socket
from mlx_driver.backends.distributed import ring
from mlx_driver.backends.distributed import process_group
ring.ring_timer.__file__, join = {str(timer)!r}, ring.join
process_group.ProcessGroup.tell = lambda *_: psutil.Process().children()[0].kill()
def alone(rank, addresses, sharers):
    with socket.create_server(("127.0.0.1", 0)) as other:
        return join(rank, [addresses[0], [f"127.0.0.1:{{other.getsockname()[1]}}"]], sharers)
ring.join = alone
"""
    assert refusal(models["llama"], *TWO, launch=patched(code)).startswith("rank 1 died")


@pytest.mark.parametrize(
    ("kind", "sizes", "flags", "cause"),
    [
        ("mamba", {}, (), "no tensor-parallel form of mamba"),
        ("llama", {"hidden": 96, "heads": 6, "kv_heads": 3}, (), "3 heads (n_kv_heads) do not"),
        ("llama", {}, ("--adapter", "lora"), "merge it first"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_in_one_line(tiny, kind, sizes, flags, cause):
    assert cause in refusal(tiny(kind, layers=2, **sizes), *TWO, *flags)


@pytest.fixture
def cluster(tmp_path):
    """Flags and options for two hosts, the second behind a stand-in for ssh that runs `script`."""

    def build(script, **more):
        ssh, hostfile = tmp_path / "ssh", tmp_path / "hosts.json"
        ssh.write_text(f'#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\n{script}\n')
        ssh.chmod(0o755)
        hosts = [{"ssh": name, "ips": ["127.0.0.1"], "rdma": []} for name in ("first", "second")]
        hostfile.write_text(json.dumps({"hosts": hosts, **more}))
        return ("--hostfile", hostfile), {"env": {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}

    return build


def test_a_hostfile_starts_ranks_over_ssh(models, cluster):
    script = 'echo "Welcome to $2"; exec sh -c "exec $3"'
    flags, options = cluster(script, backend="ring", envs=["MLX_RING_VERBOSE=1"])
    with Host(models["llama"], *flags, **options) as host:
        assert host.generate([65], logprobs=0).tokens == oracle.greedy(models["llama"], [65], 16)
        (rank,) = followers(host)
        assert host.close() == 0
        assert not rank.is_running() and "Rank 1 connecting" in host.stderr


def test_a_host_that_cannot_be_reached_is_named(models, cluster):
    flags, options = cluster("exit 255")
    assert refusal(models["llama"], *flags, **options) == "rank 1 on second exited with status 255"


def test_a_host_with_other_weights_is_refused(tiny, models, cluster, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    other = tiny("llama", **SIZES, seed=1) / "model.safetensors"
    flags, options = cluster(f'cp {other} {model}/; exec sh -c "exec $3"')
    with Host(model, *flags, **options) as host:
        assert "rank 1 on second has other model files" in host.ask("ready").error
        assert host.close() == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[", "truncated"),
        ('[{"ssh": "localhost"}]', "missing required field `ips`"),
        ('[{"ssh": "localhost", "ips": ["0.0.0.0"]}]', "not the address of one machine"),
        ('{"backend": "mpi", "hosts": []}', "only the ring backend"),
    ],
)
def test_a_bad_hostfile_is_refused_in_one_line(models, tmp_path, content, cause):
    (hostfile := tmp_path / "hosts.json").write_text(content)
    arguments = command("run", models["llama"], "--hostfile", hostfile, "-p", "Hello")
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True)
