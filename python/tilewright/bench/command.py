"""One run of `tilewright bench`: choose the rows and the contenders, run them, report."""

import argparse
import importlib
import json
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright.bench import report, shapes
from tilewright.bench.device import Ceilings, default_device, device_name, measure_ceilings
from tilewright.bench.runner import (
    CPU_WINDOW_MS,
    GPU_WINDOW_MS,
    Entry,
    Results,
    Row,
    default_window,
    run_shape,
    time_the_host,
)
from tilewright.bench.suite import Lineup, S, Suite

_RECORDED_ON = "H100 80GB HBM3"
_LONGEST_CALL_SECONDS = 30


def _choose_shapes(suite: Suite[S], args: argparse.Namespace, device: torch.device) -> list[S]:
    own = [shape for path in args.shapes for shape in shapes.from_file(suite, path)]
    own += [shapes.from_flag(suite, text, number) for number, text in enumerate(args.shape, 1)]
    found = own or shapes.built_in(suite, device)
    names = Counter(shape.name for shape in found)
    for shape in found:
        if names[shape.name] > 1:
            raise ValueError(f"two shapes are named {shape.name!r}")
        if shape.versus and shape.versus not in names:
            raise ValueError(f"shape {shape.name!r}: versus names no shape: {shape.versus!r}")

    def matches(shape: S, pattern: str) -> bool:
        return pattern in (shape.name, shape.group) or fnmatchcase(shape.name, pattern)

    for pattern in args.only:
        if not any(matches(shape, pattern) for shape in found):
            raise ValueError(f"--only {pattern!r} matches none of {', '.join(names)}")
    return [s for s in found if not args.only or any(matches(s, pattern) for pattern in args.only)]


def _choose_peers(
    suite: Suite[S], wanted: list[str], device: torch.device
) -> tuple[list[str], list[str]]:
    """Those to time, and those whose recorded times stand in."""
    live = list(suite.peers(device))
    recorded = [peer for peer in suite.recorded if peer not in live]
    known = live + (recorded if _RECORDED_ON in device_name(device) else [])
    for peer in wanted:
        if peer not in (*known, "none"):
            raise ValueError(f"--peers {peer!r} is not to be had here: {', '.join(known)}, none")
    chosen = [peer for peer in known if not wanted or peer in wanted]
    return [peer for peer in chosen if peer in live], [peer for peer in chosen if peer not in live]


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the run, so that minutes of measurement are not lost to a typing mistake."""
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} must name a file in a folder that exists, not {path}")
        if path and any(path.resolve() == source.resolve() for source in args.shapes):
            raise ValueError(f"{flag} would overwrite the shapes in {path}")
    if args.plot:
        from tilewright.bench import plot  # matplotlib takes a second to load.

        plot.check_format(args.plot)


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def _measure(
    suite: Suite[S], shape: S, lineup: Lineup, ceilings: Ceilings, args: argparse.Namespace
) -> Row:
    if (seconds := shape.flops() / ceilings.matmul_tflops / 1e12) > _LONGEST_CALL_SECONDS:
        limit = f"the limit is {_LONGEST_CALL_SECONDS} s"
        return Row(shape, skipped=f"one call would take about {seconds:,.0f} s, and {limit}")
    window = args.window or default_window(shape, lineup.device)
    return run_shape(suite, shape, lineup, window, args.rounds)


def run(args: argparse.Namespace) -> int:
    suite: Suite[Any] = importlib.import_module(f"tilewright.bench.{args.suite}").SUITE
    device = torch.device("cpu") if args.cpu else default_device()
    chosen, built_in = _choose_shapes(suite, args, device), shapes.built_in(suite, device)
    peers, recorded = _choose_peers(suite, args.peers, device)
    lineup = Lineup(device, args.backend or [None], peers)
    _check_outputs(args)

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    if device.type == "cpu":
        which = "your shapes" if args.shape or args.shapes else "CPU-sized shapes"
        console.print(f"{'As asked' if args.cpu else 'No GPU is usable'}: {which} run on the CPU.")

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(report.as_json(results), indent=1) + "\n")

    with _progress_bar() as progress:
        task = progress.add_task("ceilings", total=len(chosen))
        window = args.window or (CPU_WINDOW_MS if device.type == "cpu" else GPU_WINDOW_MS)
        results = Results(suite.name, device_name(device), measure_ceilings(device, window))
        try:  # A run that is cut short still shows, and saves, what it has measured.
            for shape in chosen:
                progress.update(task, description=shape.name)
                row = _measure(suite, shape, lineup, results.ceilings, args)
                for peer in recorded if row.entries and shape in built_in else ():
                    if time := suite.recorded[peer].get(shape.name):
                        row.entries.insert(1, Entry(peer, microseconds=time, recorded=True))
                results.rows.append(row)
                save()
                progress.advance(task)
                if row.error:  # After a fault, a CUDA context serves no further work.
                    break
            else:
                results.host_microseconds = time_the_host(suite, lineup)
                save()
        finally:
            progress.stop()
            report.show(results, console)

    if any(row.is_wrong for row in results.rows):
        return 1
    if not any(row.time for row in results.rows):
        raise ValueError("none of the shapes could be run")
    if args.plot:
        from tilewright.bench import plot

        plot.draw(results, args.plot)
    return 0
