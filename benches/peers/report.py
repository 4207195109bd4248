"""Timings as Markdown tables, and as a chart."""

from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from statistics import median

from job import Timing
from workloads import WORKLOADS

MEMCPY, ALLOC, ORDINARY, NIXL = "memcpy", "kvferry, alloc pools", "kvferry, ordinary memory", "NIXL, same host"
STREAM, TCP, NIXL_TCP, MOONCAKE = "plain socket stream", "kvferry, TCP", "NIXL, TCP", "Mooncake, TCP"
PACKAGES = ["kvferry", "nixl", "mooncake-transfer-engine-non-cuda"]

# By workload and by row, a timing for each round.
Results = dict[str, dict[str, list[Timing]]]

# Our row, and those of which the fastest in each round is compared with it.
RATIOS = {
    "Same host, ordinary memory, to the best peer": (ORDINARY, [NIXL, NIXL_TCP, MOONCAKE]),
    "TCP, to the best peer": (TCP, [NIXL_TCP, MOONCAKE]),
    "`kvferry.alloc` pools, to `memcpy`": (ALLOC, [MEMCPY]),
    "TCP, to a plain stream": (TCP, [STREAM]),
}


def tables(results: Results) -> str:
    rows = list(next(iter(results.values())))

    def table(title: str, names: Iterable[str], cell: Callable[[str, str], str]) -> str:
        lines = [[title, *results], ["---"] * (len(results) + 1)]
        lines += [[name, *(cell(name, workload) for workload in results)] for name in names]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def ratio(name: str, workload: str) -> str:
        ours, others = RATIOS[name]
        rounds = zip(*(results[workload][row] for row in [ours, *others]), strict=True)
        return _spread([min(theirs).median / own.median for own, *theirs in rounds])

    def speed(row: str, workload: str) -> str:
        timings = results[workload][row]
        if workload != "small":
            return _spread(_rates(workload, timings))
        return f"{median(t.median for t in timings) * 1e6:.0f}, {median(t.p99 for t in timings) * 1e6:.0f}"

    def cpu(row: str, workload: str) -> str:
        return f"{median(timing.cpu for timing in results[workload][row]) / WORKLOADS[workload].nbytes * 1e9:.2f}"

    ratios = [name for name, (ours, others) in RATIOS.items() if {ours, *others} <= set(rows)]
    parts = [
        table("Times as fast", ratios, ratio),
        table("GB/s; small: median and 99th percentile in µs", rows, speed),
        table("CPU seconds a GB", rows, cpu),
        ", ".join(f"{package} {version(package)}" for package in PACKAGES),
    ]
    return "\n\n".join(parts)


def _rates(workload: str, timings: list[Timing]) -> list[float]:
    return [WORKLOADS[workload].nbytes / timing.median / 1e9 for timing in timings]


def _spread(values: list[float]) -> str:
    middle = median(values)
    return f"{middle:.3g} ±{max(abs(value / middle - 1) for value in values):.0%}"


def draw(results: Results, file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (panels,) = pyplot.subplots(1, len(results), figsize=(11, 3), sharex=True, sharey=True, squeeze=False)
    for panel, (workload, rows) in zip(panels, results.items(), strict=True):
        rates = [median(_rates(workload, timings)) for timings in rows.values()]
        colours = [
            "#0072b2" if "kvferry" in row else "#bbbbbb" if row in (MEMCPY, STREAM) else "#e69f00" for row in rows
        ]
        panel.bar_label(panel.barh(list(rows), rates, color=colours), fmt="%.3g", padding=2)
        panel.set(title=f"{workload}: {WORKLOADS[workload].piece_bytes:,} B pieces", xlabel="GB/s")
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)
