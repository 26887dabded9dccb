"""The step suite's tables."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from tilewright.bench.report import figure, new_table
from tilewright.bench.step.measure import OURS, PEER, GenerateRow, Row, StepRow


def _figure(value: float | None) -> str:
    return figure(value) if value else ""


def _ratio(above: float | None, below: float | None, form: str) -> str:
    return format(above / below, form) if above and below else ""


def _steps(rows: Sequence[StepRow]) -> Table:
    numbers = ["us", "floor", "of ceiling", f"{PEER} us", "speed-up", "logits differ"]
    table = new_table(["step"], numbers)
    for row in rows:
        ours, peer = row.microseconds.get(OURS), row.microseconds.get(PEER)
        floor, difference = sum(row.floors.values()), row.logits_difference
        unchecked = "UNCHECKED" if difference is None else "WRONG"
        table.add_row(
            row.name,
            _figure(ours) or "FAILED",
            _figure(floor),
            _ratio(floor, ours, ".1%"),
            _figure(peer),
            unchecked if "check" in row.errors else _ratio(peer, ours, ".2f"),
            "" if difference is None else f"{difference:.2%}",
        )
    return table


def _shares(row: StepRow) -> Table:
    numbers = ["launches", "us", "of step", "floor", "of ceiling", "us a call", "floor a call"]
    table = new_table([row.name], numbers)
    step = sum(share.microseconds for share in row.shares)
    for share in row.shares:
        floor = row.floors.get(share.part)
        calls = None if share.part == "other" else share.calls
        table.add_row(
            share.part,
            str(share.launches),
            _figure(share.microseconds),
            _ratio(share.microseconds, step, ".1%"),
            _figure(floor),
            _ratio(floor, share.microseconds, ".1%"),
            _ratio(share.microseconds, calls, ".2f"),
            _ratio(floor, calls, ".2f"),
        )
    table.add_row("all", str(sum(share.launches for share in row.shares)), _figure(step))
    return table


def _generation(rows: Sequence[GenerateRow]) -> Table:
    table = new_table(["generate"], ["tokens/s", PEER, "ratio", "peak MiB", PEER, "ratio"])
    for row in rows:
        cells: list[str] = []
        mebibytes = {name: peak / 2**20 for name, peak in row.peak_bytes.items()}
        for figures in (row.tokens_per_second, mebibytes):
            ours, peer = figures.get(OURS), figures.get(PEER)
            cells += _figure(ours) or "FAILED", _figure(peer), _ratio(ours, peer, ".3f")
        table.add_row(row.name, *cells)
    return table


def show(rows: Sequence[Row], console: Console) -> None:
    steps = [row for row in rows if isinstance(row, StepRow)]
    tables = [_shares(row) for row in steps if row.shares]
    if steps:
        tables.append(_steps(steps))
    if generations := [row for row in rows if isinstance(row, GenerateRow)]:
        tables.append(_generation(generations))
    for table in tables:
        console.print("", table)
    for row in rows:
        for part, error in row.errors.items():
            console.print(f"{row.name}: {part} FAILED: {error}", soft_wrap=True)
