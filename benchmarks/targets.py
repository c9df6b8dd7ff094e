"""The ratios that the driver is held to."""

from dataclasses import dataclass

from benchmarks.results import Reading, Results
from benchmarks.workloads import GPU_SHAPES


@dataclass(frozen=True)
class Target:
    """`peer` is to be `goal` times as good as `against`, whose metric may be another one."""

    label: str
    goal: float
    workload: str
    metric: str
    against: str
    peer: str = "driver"
    against_metric: str = ""
    device: str = ""
    at_most: bool = False

    def readings(self, results: Results) -> tuple[Reading, Reading] | None:
        ours = results.median(self.workload, self.metric, self.peer)
        theirs = results.median(self.workload, self.against_metric or self.metric, self.against)
        return (ours, theirs) if ours and theirs else None

    def ratio(self, ours: Reading, theirs: Reading) -> float:
        return theirs.value / ours.value if ours.unit == "s" else ours.value / theirs.value

    def by_round(self, results: Results) -> list[float]:
        """Peers take turns, so each round's two readings were taken side by side."""
        peers = results.workloads[self.workload].peers
        ours = peers[self.peer].readings(self.metric)
        theirs = peers[self.against].readings(self.against_metric or self.metric)
        return list(map(self.ratio, ours, theirs)) if len(ours) == len(theirs) else []

    def met(self, ratio: float) -> bool:
        return ratio <= self.goal if self.at_most else ratio >= self.goal


def _sizes(
    label: str, goal: float, workload: str, metric: str, against: str, device: str = ""
) -> list[Target]:
    return [
        Target(label + note, goal, workload + suffix, metric, against, device=device)
        for note, suffix in (("", ""), (", small size", "-small"))
    ]


def _own(label: str, goal: float, workload: str, metric: str) -> Target:
    return Target(label, goal, workload, metric, "driver", against_metric="first token, cold")


def _beside_llama(label: str, workload: str, prefill: float, decode: float) -> list[Target]:
    return [
        Target(f"{label}, prefill", prefill, workload, "prefill", _LLAMA, device="cpu"),
        Target(f"{label}, decode", decode, workload, "greedy", _LLAMA, device="cpu"),
        Target(f"{label}, peak memory", 1, workload, "peak memory", _LLAMA, at_most=True),
    ]


_OFF, _BLAS, _OPS = "driver-no-speculation", "mlx-lm-server-blas", "driver-stock-ops"
_LLAMA = "llama-server"


def _on_gpu(shape: str) -> list[Target]:
    server, metered = "mlx-lm-server-metered", "driver-metered"
    rows = [
        (1.4, "one", "greedy", "mlx-lm", "driver"),
        (1.4, "one", "top-p", "mlx-lm", "driver"),
        (1.4, "speculating", "sampled", "mlx-lm", "driver"),
        (2, "streams", "8 streams", "mlx-lm-batch", "driver"),
        (2, "streams", "32 streams", "mlx-lm-batch", "driver"),
        (4, "one", "first token of a turn", "mlx-lm", "driver"),
        (3, "branches", "8 branches", server, metered),
        (0.25, "branches", "memory beyond the weights", server, metered),
        (10 if "qwen3.5" in shape else 1, "one", "cold prefill", "mlx-lm", "driver"),
    ]
    return [
        Target(
            f"{shape}, {metric}",
            goal,
            f"gpu-{shape}-{row}",
            metric,
            against,
            peer,
            "",
            "gpu",
            goal < 1,
        )
        for goal, row, metric, against, peer in rows
    ]


TARGETS = [
    *(target for shape in GPU_SHAPES for target in _on_gpu(shape)),
    Target("agent run, later turns", 3, "gpu-agent", "later turns", "mlx-lm-server", device="gpu"),
    *(
        Target(
            f"{metric}, portable path on a deep tiny model",
            1,
            "overhead-deep",
            metric,
            "mlx-lm-batch",
            _OPS,
        )
        for metric in ("8 streams", "32 streams")
    ),
    *_beside_llama("16 bits", "16-bit", 1.4, 1.1),
    *_beside_llama("4 bits", "4-bit", 2, 1.6),
    Target("agent run, 16 bits", 2.5, "agent", "total", _LLAMA, device="cpu"),
    Target("agent run, 4 bits", 2.5, "agent-4-bit", "total", _LLAMA, device="cpu"),
    *_beside_llama("medium model, 16 bits", "medium", 1.4, 1.1),
    *_beside_llama("medium model, 4 bits", "medium-4-bit", 2, 1.6),
    Target("medium model, agent run", 2.5, "agent-medium", "total", _LLAMA, device="cpu"),
    *_beside_llama("large model, 16 bits", "large", 1.4, 1.1),
    *_beside_llama("large model, 4 bits", "large-4-bit", 2, 1.6),
    Target("tool loop, decode", 1.6, "tool-loop", "decode", _LLAMA, device="cpu"),
    Target("speculation, tool loop", 0.97, "tool-loop", "decode", _OFF),
    *(
        Target(f"constrained calls, {metric}", 1, "tool-calls", metric, "free")
        for metric in ("speculating", "token by token")
    ),
    *_beside_llama("mixture of experts", "experts", 1, 1),
    *_beside_llama("mixture of experts, mxfp4", "experts-mxfp4", 1, 1),
    *_beside_llama("hybrid", "hybrid", 1, 1),
    Target("divergence, 16 bits", 2, "precision", "divergence", "mlx-lm", at_most=True),
    Target("divergence, 4 bits", 2, "precision-4-bit", "divergence", "mlx-lm", at_most=True),
    *(
        Target(f"agent run{note}", goal, workload, "total", against, device=device)
        for workload, note in (("agent-stock", ", small model"), ("agent-small", ", small size"))
        for goal, against, device in (
            (2, "mlx-lm-server", ""),
            (2, _BLAS, "cpu"),
            (20, "mlx-lm", "cpu"),
            (20, "mlx-lm-uncached", "cpu"),
        )
    ),
    Target("agent run", 4, "agent", "total", "mlx-lm", device="gpu"),
    Target("cold prefill", 18, "prefill", "prefill", "mlx-lm", device="cpu"),
    Target("plain decode", 4.5, "decode", "greedy", "mlx-lm", device="cpu"),
    Target("plain decode, top-p", 4.5, "decode", "top-p", "mlx-lm", device="cpu"),
    Target("plain decode, 4-bit", 4.5, "decode-4-bit", "greedy", "mlx-lm", device="cpu"),
    Target("plain decode", 1.1, "decode", "greedy", "mlx-lm", device="gpu"),
    Target("cold prefill", 1, "prefill", "prefill", "mlx-lm", device="gpu"),
    Target("rewrite", 2.5, "rewrite", "decode", "mlx-lm", device="gpu"),
    Target("schema extraction", 2, "extract", "decode", "mlx-lm", device="gpu"),
    Target("decode, GPU code on a tiny model", 1.1, "overhead", "greedy", "mlx-lm", _OPS),
    Target("prefill, GPU code on a tiny model", 1, "overhead", "prefill", "mlx-lm", _OPS),
    Target("8 at once, shared prefix", 2, "shared-prefix", "throughput", "mlx-lm-server"),
    Target("8 at once, shared prefix", 2, "shared-prefix", "throughput", _LLAMA, device="cpu"),
    Target("8 at once", 3, "batch", "throughput", "driver-serial"),
    Target("spawn to capabilities", 2, "start-up-small", "serving", "mlx-lm"),
    Target(
        "peak memory",
        1.2,
        "memory",
        "model's peak",
        "driver",
        against_metric="weights",
        at_most=True,
    ),
    _own("first token, prefix in memory", 25, "long-prefix", "first token, from memory"),
    _own("first token, prefix on disk", 15, "long-prefix", "first token, after a restart"),
    Target("speculation, rewrite", 2, "rewrite", "decode", _OFF),
    Target("speculation, schema extraction", 1.5, "extract", "decode", _OFF),
    Target("speculation, free prose", 0.97, "prose", "decode", _OFF),
    *_sizes("beam search", 10, "beams", "search", "mlx-lm"),
    *_sizes("image, first token", 5, "image", "first token, cold", "mlx-vlm", "cpu"),
    _own("image, follow-up", 20, "image", "first token, follow-up"),
    _own("image, follow-up, small size", 20, "image-small", "first token, follow-up"),
    *(
        Target(f"embedding, {metric}", 2, "embed", metric, against, "driver-embed", device="cpu")
        for metric in ("paragraphs", "one short text")
        for against in ("onnxruntime", "onnxruntime-unbatched", "llama-server-embed")
        if (metric, against) != ("one short text", "onnxruntime-unbatched")
    ),
    Target(
        *("four continuations in 1.2x the prompt's time", 0.833, "score", "four continuations"),
        against="driver",
        against_metric="prompt alone",
    ),
    Target("Node client, 1 stream", 0.97, "client", "1 at once", "driver", "node"),
    Target("Node client, 8 streams", 0.97, "client", "8 at once", "driver", "node"),
    *(
        Target(f"{label}, {metric}{note}", goal, workload, metric, "driver", peer)
        for label, peer, goal in (
            ("Python client", "python", 0.97),
            ("Python client on asyncio", "python-async", 0.97),
            ("serve", "serve", 0.95),
        )
        for workload, note in (("ways-in", ""), ("ways-in-tiny", ", tiny model"))
        for metric in ("1 at once", "8 at once")
    ),
    Target(
        "agent run through the Python client", 0.97, "agent-clients", "total", "driver", "python"
    ),
    Target("agent run through serve", 0.95, "agent-clients", "total", "driver", "serve"),
]
