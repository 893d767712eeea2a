"""The results of the CPU races as Markdown tables and as a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from cpu_race import Ratio, Result
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:#.3g}"


def _verdict(ratio: Ratio) -> str:
    text = f"{ratio.value:.2f}x {ratio.against}"
    if ratio.target is None:
        return text
    return f"{text} ({ratio.target:g}{', **missed**' if ratio.is_missed else ''})"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def tables(results: Sequence[Result]) -> str:
    """One table for each unit."""
    lines = []
    for unit in dict.fromkeys(result.unit for result in results):
        group = [result for result in results if result.unit == unit]
        names = list(group[0].speeds)
        lines += [_row([unit, *names, "Ratio (target)"]), "|---|" + "--:|" * len(names) + "---|"]
        for result in group:
            speeds = [_figure(result.speeds[name]) for name in names]
            lines.append(_row([result.title, *speeds, "; ".join(map(_verdict, result.ratios))]))
        lines.append("")
    return "\n".join(lines)


def draw_chart(results: Sequence[Result], machine: str, path: Path) -> None:
    ratios = [ratio for result in results for ratio in result.ratios if ratio.target]
    figure = Figure(figsize=(10, 1.4 + 0.23 * len(ratios)), layout="constrained")
    axes, rows = figure.subplots(), range(len(ratios))
    colors = ["#d9822b" if ratio.is_missed else "#3b7fb5" for ratio in ratios]
    axes.barh(rows, [ratio.value for ratio in ratios], height=0.7, color=colors)
    targets = [ratio.target for ratio in ratios]
    axes.plot(targets, rows, "k|", markersize=11, markeredgewidth=2, label="target")
    for row, ratio in zip(rows, ratios):
        label = f"{ratio.value:.2f}x {ratio.against}"
        axes.text(max(ratio.value, ratio.target) * 1.06, row, label, va="center", fontsize=8)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(ticks[0], 3 * max(max(ratio.value, ratio.target) for ratio in ratios))
    axes.set_yticks(rows, [ratio.title for ratio in ratios], fontsize=8)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xlabel("narrowfloat's speed over its peer's, in the same run (orange: target missed)")
    axes.set_title(machine, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
