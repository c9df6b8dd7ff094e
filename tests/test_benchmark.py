"""The benchmark runs from end to end on a tiny model. No timing is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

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
        *("--model", tiny("llama"), "--texts", "tuning", "--rounds", 1, "--only", "agent-small"),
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
