"""The tables and the chart of `make bench`."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from utils.benchmarks.worker import THEN_FORWARD
from utils.benchmarks.workloads import EVERYTHING, NOTHING, ONE_LAYER, REQUESTS

OURS, UNCOMPILED, COMPILED, LIMIT = "hf_capture", "stock", "stock, compiled", "limit"
NNSIGHT, LENS, LLAMA_CPP = "nnsight", "TransformerLens", "llama.cpp"
PEERS = (UNCOMPILED, COMPILED, THEN_FORWARD, NNSIGHT, LENS, LLAMA_CPP)

Results = dict[str, dict[str, Any]]


def speeds_for(result: dict[str, Any], request: str) -> dict[str, float]:
    """The median tokens a second of each contender that can serve the request."""
    speeds = result["speeds"]
    stock_request = EVERYTHING if request == ONE_LAYER else request
    calls = {name: speeds.get(name, {}).get(request) for name in (OURS, NNSIGHT, LENS, LLAMA_CPP)}
    calls |= {name: speeds[name][stock_request] for name in (UNCOMPILED, COMPILED)}
    calls |= {THEN_FORWARD: None if request == NOTHING else speeds[UNCOMPILED][THEN_FORWARD]}
    return {name: median(made) for name, made in (calls | {LIMIT: speeds[LIMIT][NOTHING]}).items() if made}


def lead(speeds: dict[str, float]) -> float:
    return speeds[OURS] / max(speeds.get(name, 0) for name in PEERS)


def tables(results: Results) -> str:
    lines = head("tokens/s", "capturing", OURS, *PEERS, LIMIT, "times the fastest peer", "of the limit")
    for title, result in results.items():
        for request in REQUESTS:
            speeds = speeds_for(result, request)
            figures = [f"{speeds[name]:.1f}" if name in speeds else "" for name in (OURS, *PEERS, LIMIT)]
            ratios = f"**{lead(speeds):.2f}**", f"{speeds[OURS] / speeds[LIMIT]:.0%}"
            lines.append(row([title * (request == EVERYTHING), request, *figures, *ratios]))
    lines += head("first call: seconds, peak MiB", "compile cache", OURS, COMPILED, UNCOMPILED)
    for title, result in results.items():
        for state in filter(result.__contains__, ("cold", "warm")):
            costs = [f"{seconds:.1f}, {peak:,.0f}" for seconds, peak in result[state].values()]
            lines.append(row([title, state, *costs, *[""] * (3 - len(costs))]))
    for title, result in results.items():
        if "resident" in result:
            first, last, most = result["resident"]
            lines.append(
                f"\n{title}, in short calls: capturing everything takes {result['capture cost']:.3f} times as long as "
                f"capturing nothing, and a large cache {result['cache cost']:.3f} times as long as a tight one. "
                f"Resident memory goes from {first:,.0f} MiB to {last:,.0f}, and reaches {most:,.0f}."
            )
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.7 * len(results) + 1.3), layout="constrained")
    axes = figure.subplots()
    for offset, request in enumerate(REQUESTS):
        leads = [lead(speeds_for(result, request)) for result in results.values()]
        bars = axes.barh([place + 0.28 * (offset - 1) for place in range(len(leads))], leads, 0.26, label=request)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("hf_capture's tokens/s, as a multiple of the fastest peer's")
    axes.set_title(next(iter(results.values()))["hardware"], fontsize=10)
    figure.legend(title="capturing", loc="outside right upper")
    figure.savefig(path)


def head(*cells: str) -> list[str]:
    return ["", row(cells), row(["---"] * len(cells))]


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
