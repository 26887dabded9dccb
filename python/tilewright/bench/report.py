"""Results as a table with a summary, and as JSON."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewright import __version__
from tilewright.bench import combinations
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.runner import Entry, Results, Row
from tilewright.bench.shapes import as_entry, as_flag
from tilewright.bench.suite import Shape

_CLIFF = 0.9
_SLOW_PATH = 1.5  # Times what is justified.
_WORST_SHOWN = 10


@dataclass(frozen=True)
class Comparison:
    """Our speed over another contender's, on the rows of a group where both have a time."""

    group: str
    contender: str
    rows: int
    mean: float
    geometric_mean: float
    worst: float
    worst_row: str


@dataclass(frozen=True)
class Rates:
    tflops: float
    gbps: float
    ceiling: str  # The one that this shape would reach first: "matmul" or "read".
    share_of_ceiling: float


def rates(shape: Shape, microseconds: float, ceilings: Ceilings) -> Rates:
    tflops, gbps = shape.flops() / microseconds / 1e6, shape.traffic() / microseconds / 1e3
    matmul_tflops = ceilings.matmul_tflops * shape.matmul_speed()
    share, ceiling = max((tflops / matmul_tflops, "matmul"), (gbps / ceilings.read_gbps, "read"))
    return Rates(tflops, gbps, ceiling, share)


def label(entry: Entry) -> str:
    return f"{entry.name} (recorded)" if entry.recorded else entry.name


def comparisons(results: Results) -> list[Comparison]:
    found = defaultdict(list)
    for row in results.rows:
        for entry in row.entries[1:]:
            if speedup := row.speedup(entry):
                found[row.shape.group, label(entry)].append((speedup, row.shape.name))
    summary = []
    for (group, contender), pairs in found.items():
        speedups = [speedup for speedup, _ in pairs]
        means = statistics.mean(speedups), statistics.geometric_mean(speedups)
        summary.append(Comparison(group, contender, len(pairs), *means, *min(pairs)))
    return summary


def with_twins(results: Results) -> list[tuple[Row, Row | None]]:
    """Each row, and the one that its `versus` names."""
    named: dict[str | None, Row] = {row.shape.name: row for row in results.rows}
    return [(row, named.get(row.shape.versus)) for row in results.rows]


def speedup_over(twin: Row | None, row: Row) -> float | None:
    return twin.time / row.time if twin and twin.time and row.time else None


def justified_microseconds(row: Row, twin: Row | None, ceilings: Ceilings) -> float:
    """The row's floor, stretched by as much as its twin takes over its own."""

    def floor(shape: Shape) -> float:
        return rates(shape, 1, ceilings).share_of_ceiling

    stretch = twin.time / floor(twin.shape) if twin and twin.time else 1
    return floor(row.shape) * max(stretch, 1)


def figure(value: float) -> str:
    """At least three significant digits."""
    return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def new_table(words: list[str], numbers: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _table(results: Results) -> Table:
    table = new_table(["shape", "contender"], ["us", "TFLOP/s", "GB/s", "of ceiling", "speed-up"])
    for row in results.rows:
        if not row.entries:
            table.add_row(Text(row.shape.name), "FAILED" if row.error else "skipped")
        for index, entry in enumerate(row.entries):
            who = label(entry)
            if entry.operator and (index == 0 or entry.operator != row.entries[0].operator):
                is_plain = index == 0 or entry.operator.startswith(entry.name)
                who = entry.operator if is_plain else f"{who}: {entry.operator}"
            cells = ["FAILED" if entry.fault else "refused"]
            if entry.microseconds:
                rate = rates(row.shape, entry.microseconds, results.ceilings)
                speedup = row.speedup(entry) if index else None
                cells = [
                    *map(figure, (entry.microseconds, rate.tflops, rate.gbps)),
                    f"{rate.share_of_ceiling:.1%} {rate.ceiling}",
                    "WRONG" if entry.fault else f"{speedup:.3f}" if speedup else "",
                ]
            style = "red" if entry.fault else "" if index else "bold"
            table.add_row(*map(Text, ("" if index else row.shape.name, who, *cells)), style=style)
    return table


def _summary(results: Results) -> list[str]:
    lines = []
    for one in comparisons(results):
        lines.append(
            f"{one.group}, over {one.contender}: mean {one.mean:.3f}, geometric"
            f" {one.geometric_mean:.3f}, worst {one.worst:.3f} ({one.worst_row}), of {one.rows}"
        )
    for row, twin in with_twins(results) if results.suite != combinations.SUITE.name else ():
        if speedup := speedup_over(twin, row):
            lines.append(f"{row.shape.name}, over {row.shape.versus}: {speedup:.3f}")
    if lines:
        lines.insert(0, "Speed-up is our speed over the other's; below 1, we are slower.")
    if any(entry.recorded for row in results.rows for entry in row.entries):
        lines.append("Recorded times come from another H100, not from this run.")
    if results.host_microseconds:
        times = (f"{name} {time:.1f} us" for name, time in results.host_microseconds.items())
        lines.append(f"Host time of a call: {', '.join(times)}")
    for row in results.rows:
        notes = [("skipped", row.skipped), ("FAILED", row.error)]
        for entry in row.entries:
            notes += [
                (f"{entry.name} refused", entry.refusal),
                (f"{entry.name} {'is WRONG' if entry.microseconds else 'FAILED'}", entry.fault),
            ]
        lines += [f"{row.shape.name}: {what}: {why}" for what, why in notes if why]
    return lines


def show(results: Results, console: Console) -> None:
    ceilings, method = results.ceilings, results.method
    console.print(f"{results.suite} on {results.device}")
    console.print(
        f"Measured ceilings: {figure(ceilings.matmul_tflops)} TFLOP/s in torch's sustained"
        f" {ceilings.matmul_dtype} matmul, {figure(ceilings.read_gbps)} GB/s in a plain read\n"
        f"Timings: {method.rounds} of {method.window_ms:g} ms each, or of"
        f" {method.memory_window_ms:g} ms where memory is the limit\n",
        soft_wrap=True,
    )
    console.print(_table(results))
    console.print("", *_summary(results), sep="\n", soft_wrap=True)


def show_sweep(everything: list[Results], console: Console) -> None:
    if drawn := [results for results in everything if results.suite != combinations.SUITE.name]:
        _show_cliffs(drawn, console)
    for results in everything:
        if results.suite == combinations.SUITE.name:
            _show_slow_paths(results, console)


def _show_slow_paths(results: Results, console: Console) -> None:
    """The worst rows, and all that take far longer than their bytes and arithmetic justify."""
    timed = [
        (row.time / justified_microseconds(row, twin, results.ceilings), row.time, row, twin)
        for row, twin in with_twins(results)
        if row.time
    ]
    timed.sort(key=lambda one: -one[0])
    slow = sum(ratio > _SLOW_PATH for ratio, *_ in timed)
    table = new_table(["combination", "operator", "held against"], ["us", "justified", "times"])
    for ratio, time, row, twin in timed[: max(slow, _WORST_SHOWN)]:
        words = row.shape.name, row.entries[0].operator, "twin" if twin and twin.time else "floor"
        table.add_row(*words, figure(time), figure(time / ratio), f"{ratio:.2f}")
    failed = sum(row.is_wrong for row in results.rows)
    skipped = sum(bool(row.skipped) for row in results.rows)
    console.print("", table, "")
    console.print(
        f"Of {len(results.rows)} combinations, {failed} failed and {skipped} were skipped."
        f" Over {_SLOW_PATH} times what is justified: {slow}.",
        soft_wrap=True,
    )


def _show_cliffs(everything: list[Results], console: Console) -> None:
    """The means over each row's best peer, and the rows that fall far short of it."""
    speedups, cliffs = defaultdict(list), []
    rows = [(results.suite, row) for results in everything for row in results.rows]
    for suite, row in rows:
        if (peer := row.best_peer) and (speedup := row.speedup(peer)):
            for name in ("all", suite, f"{suite}, {row.shape.group}"):
                speedups[name].append(speedup)
            if speedup < _CLIFF:
                cliffs.append((speedup, _cliff(suite, row, peer)))
    table = new_table(["over the best peer"], ["shapes", "geometric mean", "worst", "best"])
    for name, values in sorted(speedups.items()):
        figures = statistics.geometric_mean(values), min(values), max(values)
        table.add_row(name, str(len(values)), *(f"{value:.3f}" for value in figures))
    compared = len(speedups["all"])
    console.print("", table, "")
    console.print(
        f"Of {len(rows)} shapes, {sum(row.is_wrong for _, row in rows)} failed and {compared} were"
        f" compared with a peer. Under {_CLIFF} of its speed: {len(cliffs)}.",
        *(f"{speedup:.3f} {text}" for speedup, text in sorted(cliffs)),
        sep="\n",
        soft_wrap=True,
    )


def _cliff(suite: str, row: Row, peer: Entry) -> str:
    times = (
        f"{e.operator or e.name} {figure(e.microseconds or 0)} us" for e in (row.entries[0], peer)
    )
    return f"{row.shape.name}: {', '.join(times)}\n      {suite} --shape '{as_flag(row.shape)}'"


def as_json(results: Results) -> dict[str, Any]:
    def contender(row: Row, entry: Entry) -> dict[str, Any]:
        time = entry.microseconds
        measured = asdict(rates(row.shape, time, results.ceilings)) if time else {}
        return asdict(entry) | measured | {"speedup": row.speedup(entry)}

    return {
        "suite": results.suite,
        "device": results.device,
        "versions": {"tilewright": __version__, "torch": str(torch.__version__)},
        "ceilings": asdict(results.ceilings),
        "method": asdict(results.method),
        "host_microseconds": results.host_microseconds,
        "rows": [
            {
                "shape": as_entry(row.shape),
                "skipped": row.skipped,
                "error": row.error,
                "speedup_over_versus": speedup_over(twin, row),
                "justified_microseconds": justified_microseconds(row, twin, results.ceilings),
                "contenders": [contender(row, entry) for entry in row.entries],
            }
            for row, twin in with_twins(results)
        ],
        "summary": [asdict(one) for one in comparisons(results)],
    }
