"""The ratios that the driver is held to."""

from dataclasses import dataclass

from benchmarks.results import Reading, Results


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


_OFF, _BLAS, _OPS = "driver-no-speculation", "mlx-lm-server-blas", "driver-stock-ops"

TARGETS = [
    *_sizes("agent run", 2, "agent", "total", "mlx-lm-server"),
    *_sizes("agent run", 2, "agent", "total", _BLAS, "cpu"),
    *_sizes("agent run", 1, "agent", "total", "llama-server", "cpu"),
    *_sizes("agent run", 20, "agent", "total", "mlx-lm", "cpu"),
    *_sizes("agent run", 20, "agent", "total", "mlx-lm-uncached", "cpu"),
    Target("agent run", 4, "agent", "total", "mlx-lm", device="gpu"),
    Target("cold prefill", 18, "prefill", "prefill", "mlx-lm", device="cpu"),
    Target("plain decode", 4.5, "decode", "greedy", "mlx-lm", device="cpu"),
    Target("plain decode, top-p", 4.5, "decode", "top-p", "mlx-lm", device="cpu"),
    *_sizes("plain decode, 4-bit", 4.5, "4-bit", "greedy", "mlx-lm", "cpu"),
    *_sizes("cold prefill, larger model", 18, "larger", "prefill", "mlx-lm", "cpu"),
    *_sizes("plain decode, larger model", 4.5, "larger", "greedy", "mlx-lm", "cpu"),
    Target("plain decode", 1.1, "decode", "greedy", "mlx-lm", device="gpu"),
    Target("cold prefill", 1, "prefill", "prefill", "mlx-lm", device="gpu"),
    Target("rewrite", 2.5, "rewrite", "decode", "mlx-lm", device="gpu"),
    Target("schema extraction", 2, "extract", "decode", "mlx-lm", device="gpu"),
    Target("decode, GPU code on a tiny model", 1.1, "overhead", "greedy", "mlx-lm", _OPS),
    Target("prefill, GPU code on a tiny model", 1, "overhead", "prefill", "mlx-lm", _OPS),
    Target("8 at once, shared prefix", 2, "shared-prefix", "throughput", "mlx-lm-server"),
    Target("8 at once, shared prefix", 2, "shared-prefix", "throughput", _BLAS, device="cpu"),
    Target("8 at once", 3, "batch", "throughput", "driver-serial"),
    Target("spawn to capabilities", 2, "start-up", "serving", "mlx-lm"),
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
    Target("agent run through the Python client", 0.97, "agent", "total", "driver", "python"),
    Target("agent run through serve", 0.95, "agent", "total", "driver", "serve"),
]
