"""The agent run as an SVG chart: a bar for each peer, split into the run's phases."""

from html import escape

from benchmarks.agent import PHASES
from benchmarks.report import figure
from benchmarks.results import Results

COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00")
WIDTH, LEFT, BAR, LINE = 760, 160, 480, 26


def _text(x: float, y: int, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 14}" {style}>{escape(content)}</text>'


def _box(x: float, y: int, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>'


def _phases(results: Results, workload: str) -> dict[str, list[float]]:
    """Each phase's median, scaled so that they add up to the median total. Quickest peer first."""
    bars = {}
    for peer in results.workloads[workload].peers:
        medians = (results.median(workload, metric, peer) for metric in ("total", *PHASES))
        if values := [each.value for each in medians if each]:
            total, *parts = values
            bars[peer] = [part * total / sum(parts) for part in parts]
    return dict(sorted(bars.items(), key=lambda bar: sum(bar[1])))


def svg(results: Results) -> str:
    title = f"Agent run on {results.conditions.model}, in seconds (shorter is better)"
    shapes, y = [_text(12, 10, title, 'font-weight="bold"')], 10 + LINE
    for number, (phase, colour) in enumerate(zip(PHASES, COLOURS, strict=True)):
        shapes += [_box(12 + 140 * number, y, 18, colour), _text(36 + 140 * number, y, phase)]
    for workload in ("agent", "agent-4-bit", "agent-small"):
        if workload not in results.workloads or not (bars := _phases(results, workload)):
            continue
        y += LINE + 12
        shapes.append(_text(12, y, results.workloads[workload].about, 'font-style="italic"'))
        scale = BAR / max(map(sum, bars.values()))
        for peer, parts in bars.items():
            x, y = float(LEFT), y + LINE
            shapes.append(_text(LEFT - 8, y, peer, 'text-anchor="end"'))
            for seconds, colour in zip(parts, COLOURS, strict=True):
                shapes.append(_box(x, y, seconds * scale, colour))
                x += seconds * scale
            shapes.append(_text(x + 6, y, f"{figure(sum(parts))} s"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE + 6}"'
        f' font-family="sans-serif" font-size="13" role="img"><title>{escape(title)}</title>'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
