"""The benchmark runs from end to end on a tiny model. No timing is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from benchmarks import precision, shapes
from benchmarks.probes import PROBES
from benchmarks.schedule import PARTS
from benchmarks.targets import TARGETS
from benchmarks.workloads import WORKLOADS

PEERS = ("driver", "mlx-lm", "mlx-lm-server")


def benchmark(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PATH": str(folder)},  # So that there is no llama-server.
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    done = benchmark(
        folder,
        *("--model", tiny("llama"), "--small-model", tiny("llama")),
        *("--texts", "tuning", "--rounds", 1, "--only", "agent-small"),
        *("--full", "--peers", ",".join([*PEERS, "llama-server"])),
        *("--json", folder / "run.json", "--svg", folder / "run.svg"),
    )
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "run.json").read_text()), done.stdout


def rounds(results, peer):
    return results["workloads"]["agent-small"]["peers"][peer]["rounds"]


def test_peers_read_the_same_prompts_and_start_cold(run):
    firsts = {peer: rounds(run[1], peer)[0] for peer in PEERS}
    assert len({each["total"]["prompt_tokens"] for each in firsts.values()}) == 1
    for each in firsts.values():
        assert each["first turn"]["cached_tokens"] <= len("<system\n")
        assert each["later turns"]["cached_tokens"] > 200
    kept = {peer for peer in PEERS if firsts[peer]["restart and next turn"]["cached_tokens"]}
    assert kept == {"driver", "mlx-lm"}


def test_a_missing_peer_is_reported_and_the_others_are_charted(run):
    folder, _, report = run
    assert "llama-server skipped" in report
    labels = set(ElementTree.parse(folder / "run.svg").getroot().itertext())
    assert labels & {*PEERS, "llama-server"} == set(PEERS)


def test_a_later_file_replaces_rows_and_each_ratio_is_judged(run):
    folder, results, _ = run
    for peer, seconds in zip(PEERS, (2, 30, 6), strict=True):
        rounds(results, peer)[0]["total"]["value"] = seconds
    (folder / "later.json").write_text(json.dumps(results))
    report = benchmark(folder, "--report", folder / "run.json", folder / "later.json").stdout
    rows = [[cell.strip() for cell in line.split("|")] for line in report.splitlines()]
    verdicts = {row[2]: row[5:8] for row in rows if "agent run, small size" in row}
    assert verdicts["mlx-lm"] == ["15.0x", "20x", "NOT MET"]
    assert verdicts["mlx-lm-server"] == ["3.00x", "2x", "met"]


def test_every_row_is_in_one_part_and_every_target_has_a_row():
    listed = [name for part, names in PARTS.items() if part != "all" for name in names.split()]
    assert sorted(listed) == sorted([*WORKLOADS, *PROBES])
    assert {target.workload for target in TARGETS} <= set(listed)


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_llama_cpp_gets_the_very_weights_of_a_random_model(name, tiny, tmp_path):
    gguf = pytest.importorskip("gguf")
    from benchmarks import gguf_file

    sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size"]
    config = shapes.SHAPES[name] | dict.fromkeys(sizes, 128) | {"num_hidden_layers": 2}
    shapes.build(config | {"vocab_size": 320}, Path(tiny("llama")), tmp_path / "model")
    gguf_file.write(tmp_path / "model", tmp_path / "model.gguf", "bf16")
    written = {each.name: each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    mlp, ours = load_model(tmp_path / "model")[0].layers[1].mlp, written["blk.1.ffn_up_exps.weight"]
    up = (mlp.get("switch_mlp") or mlp.experts).up_proj
    expected = mx.dequantize(up.weight, up.scales, up.get("biases"), up.group_size, 4, up.mode)
    got = gguf.dequantize(ours.data, ours.tensor_type)
    assert got.std() > 0.05
    np.testing.assert_allclose(got, np.array(expected.astype(mx.float32)), rtol=2**-6, atol=2e-3)


def test_divergence_is_zero_for_a_shift_and_known_for_a_coin():
    fair, biased = np.zeros((1, 2), np.float32), np.log([[0.75, 0.25]], dtype=np.float32)
    assert precision.divergence([fair], [fair + 3]) == pytest.approx(0, abs=1e-12)
    assert precision.divergence([fair], [biased]) == pytest.approx(np.log(4 / 3) / 2)
