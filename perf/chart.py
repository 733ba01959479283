"""A report's ratios as bars on a logarithmic axis: wins go right of 1x, and losses left."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullLocator

from perf import report
from perf.report import Bar, Report

_WIN, _LOSS, _INK, _FAINT = "#2a78b8", "#d1432f", "#1c2024", "#5c666f"
_RULE, _STRIPE = "#dfe3e7", "#f4f6f8"
_TICKS = (0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)
_PEERS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "onednn": "oneDNN",
}
# In inches. After the labels, each panel is a plot with room for a figure, and then the rivals.
_ROW, _HEAD, _FOOT = 0.27, 0.95, 0.62
_LABELS, _PLOT, _FIGURE, _RIVALS = 3.95, 2.5, 0.55, 1.35


def draw(results: Report, path: Path) -> None:
    panels = list(dict.fromkeys(bar.panel for bar in results.bars))
    rows = list(dict.fromkeys((bar.name, bar.detail) for bar in results.bars))
    plot = _PLOT * max(1, 2 / len(panels))
    width = _LABELS + len(panels) * (plot + _RIVALS)
    height = _HEAD + len(rows) * _ROW + _FOOT
    figure = Figure((width, height), facecolor="white")

    def write(x: float, y: float, text: str, size: float, color: str, **style: Any) -> None:
        """At x and y inches from the top left corner."""
        figure.text(x / width, 1 - y / height, text, size=size, color=color, va="center", **style)

    write(0.15, 0.28, results.title, 13, _INK, weight="bold")
    write(0.15, height - 0.17, _caption(results), 8, _FAINT)
    for index, (name, detail) in enumerate(rows):
        if index % 2 == 0:
            bottom = 1 - (_HEAD + (index + 1) * _ROW) / height
            figure.add_artist(Rectangle((0, bottom), 1, _ROW / height, color=_STRIPE, zorder=-1))
        write(0.15, _HEAD + (index + 0.5) * _ROW, name, 9.5, _INK)
        write(_LABELS - 0.1, _HEAD + (index + 0.5) * _ROW, detail, 7.5, _FAINT, ha="right")

    ratios = [bar.ratio for bar in results.bars]
    low, high = min(*ratios, 0.9) / 1.05, max(*ratios, 2)
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    high *= (high / low) ** (_FIGURE / (plot - _FIGURE))
    for index, panel in enumerate(panels):
        left = _LABELS + index * (plot + _RIVALS)
        box = left / width, _FOOT / height, plot / width, len(rows) * _ROW / height
        axes = figure.add_axes(box, xscale="log", facecolor="none")
        bars = [bar for bar in results.bars if bar.panel == panel]
        _draw_panel(axes, {rows.index((bar.name, bar.detail)): bar for bar in bars}, ticks)
        axes.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
        if results.has_mean:
            panel += f": geometric mean {report.ratio(geometric_mean(b.ratio for b in bars))}"
        write(left, _HEAD - 0.2, panel, 10.5, _INK, weight="bold")
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Axes, bars: dict[int, Bar], ticks: list[float]) -> None:
    for row, bar in bars.items():
        won = bar.ratio >= 1
        axes.barh(row, bar.ratio - 1, 0.66, left=1, color=_WIN if won else _LOSS, zorder=2)
        axes.annotate(
            report.ratio(bar.ratio),
            (max(bar.ratio, 1), row),
            (4, 0),
            textcoords="offset points",
            va="center",
            size=9,
            weight="bold",
            color=_INK if won else _LOSS,
        )
        beside = axes.get_yaxis_transform()
        axes.text(1, row, f"vs {bar.rival}", transform=beside, va="center", size=8, color=_FAINT)
    axes.axvline(1, color=_INK, linewidth=1, zorder=3)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], size=8.5, color=_FAINT)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks([])
    axes.tick_params(length=0)
    axes.grid(axis="x", color=_RULE, zorder=0)
    axes.spines[:].set_visible(False)


def _caption(results: Report) -> str:
    machine, versions = report.hardware(), report.versions()
    peers = ", ".join(f"{name} {versions[key]}" for key, name in _PEERS.items() if key in versions)
    cpu = f"{machine['cpu']} ({machine['microarchitecture']}), {machine['cores']} cores"
    missing = f" Missing: {', '.join(results.missing)}." * bool(results.missing)
    return f"Right of 1x is better. {cpu}. {peers}.{missing}"
