"""Results as bars: one panel for shapes bound by arithmetic, and one for those bound by memory."""

import io
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilewright._files import write_atomically
from tilewright.bench.report import label, rates
from tilewright.bench.runner import Entry, Results, Row

_COLOURS = ["#0b6e99", "#e8a33d", "#9aa5ad", "#7a5ba6", "#5aa469", "#c8553d", "#4b4b4b", "#8fc7e0"]


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot must name an image, such as a .png, .svg or .pdf, not {path}")


def _timed(row: Row) -> list[tuple[Entry, float]]:
    return [(entry, entry.trusted_time) for entry in row.entries if entry.trusted_time]


def _panel(
    axes: Axes, rows: list[Row], results: Results, ceiling: str, colours: dict[str, str]
) -> None:
    by_memory = ceiling == "read"
    limit = results.ceilings.read_gbps if by_memory else results.ceilings.matmul_tflops
    factor, unit = (1, "GB/s") if by_memory else (1, "TFLOP/s") if limit > 10 else (1e3, "GFLOP/s")
    height = 0.8 / max(len(_timed(row)) for row in rows)
    for place, row in enumerate(rows):
        timed = _timed(row)
        for index, (entry, time) in enumerate(timed):
            rate = rates(row.shape, time, results.ceilings)
            value = factor * (rate.gbps if by_memory else rate.tflops)
            centre = place + (index - (len(timed) - 1) / 2) * height
            bar = axes.barh(centre, value, height * 0.92, color=colours[label(entry)])
            axes.bar_label(bar, fmt="%.0f" if value >= 100 else "%.3g", padding=3, fontsize=8)
    axes.axvline(factor * limit, color="#555555", linestyle="--", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row.shape.name for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    source = "a plain read" if by_memory else f"torch's {results.ceilings.matmul_dtype} matmul"
    axes.set_xlabel(f"{unit} (dashed: {source}, {factor * limit:.0f})")
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    """At least one row must have a time."""
    panels: dict[str, list[Row]] = {}
    for row in filter(_timed, results.rows):
        panels.setdefault(rates(row.shape, 1, results.ceilings).ceiling, []).append(row)
    names = dict.fromkeys(label(entry) for row in results.rows for entry, _ in _timed(row))
    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}
    heights = [
        len(rows) * (0.17 * max(len(_timed(row)) for row in rows) + 0.12)
        for rows in panels.values()
    ]

    with rc_context({"text.parse_math": False}):  # A $ in a shape's name is text.
        size = (8, min(sum(heights) + 0.9 + 0.6 * len(panels), 200))
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (ceiling, rows) in zip(grid.flat, panels.items(), strict=True):
            _panel(axes, rows, results, ceiling, colours)
        figure.suptitle(f"{results.suite} on {results.device} (longer is faster)", fontsize=11)
        handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    write_atomically(path, image.getvalue())
