"""One run of `tilewright bench`: choose the rows and the contenders, run them, report."""

import argparse
import importlib
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright.bench import report, shapes, sweep
from tilewright.bench.device import default_device, device_name, is_lost, measure_ceilings
from tilewright.bench.runner import (
    FULL_METHODS,
    QUICK_METHOD,
    SWEEP_METHOD,
    Entry,
    Method,
    Results,
    Row,
    run_shape,
    time_the_host,
)
from tilewright.bench.suite import Lineup, S, Shape, Suite

_RECORDED_ON = "H100 80GB HBM3"
_LONGEST_CALL_SECONDS = 30
_SECONDS_BETWEEN_SAVES = 2  # A save after each of many quick rows would take longer than they do.
_SWEEP_COUNTS = {"cuda": 200, "cpu": 20}


@dataclass(frozen=True)
class _Plan:
    suite: Suite[Any]
    shapes: list[Any]
    lineup: Lineup
    recorded_peers: list[str]
    times_the_host: bool = True


def _all_shapes(suite: Suite[S], args: argparse.Namespace, device: torch.device) -> list[S]:
    own = [shape for path in args.shapes for shape in shapes.from_file(suite, path)]
    own += [shapes.from_flag(suite, text, number) for number, text in enumerate(args.shape, 1)]
    found = own or shapes.built_in(suite, device)
    names = Counter(shape.name for shape in found)
    for shape in found:
        if names[shape.name] > 1:
            raise ValueError(f"two shapes are named {shape.name!r}")
        if shape.versus and shape.versus not in names:
            raise ValueError(f"shape {shape.name!r}: versus names no shape: {shape.versus!r}")
    return found


def _matches(shape: Shape, pattern: str) -> bool:
    return pattern in (shape.name, shape.group) or fnmatchcase(shape.name, pattern)


def _suite(name: str) -> Suite[Any]:
    suite: Suite[Any] = importlib.import_module(f"tilewright.bench.{name}").SUITE
    return suite


def _sweep_plans(args: argparse.Namespace, device: torch.device) -> list[_Plan]:
    plans = []
    drawn = sweep.draw(args.seed or 0, args.count or _SWEEP_COUNTS[device.type], device)
    for name, found in drawn.items():
        peers = [peer for peer in _suite(name).peers(device) if peer != "invariant"]
        lineup = Lineup(device, args.backend or [None], peers)
        plans.append(_Plan(_suite(name), found, lineup, [], times_the_host=False))
    return plans


def _whole_plan(name: str, args: argparse.Namespace, device: torch.device) -> _Plan:
    suite = _suite(name)
    live = suite.peers(device)
    recorded = [peer for peer in suite.recorded if peer not in live]
    return _Plan(
        suite,
        _all_shapes(suite, args, device),
        Lineup(device, args.backend or [None], live),
        recorded if _RECORDED_ON in device_name(device) else [],
    )


def _plans(args: argparse.Namespace, device: torch.device) -> list[_Plan]:
    """Each word of --only and --peers must mean something in one of the suites."""
    if args.suites == ["sweep"]:
        whole = _sweep_plans(args, device)
    else:
        whole = [_whole_plan(name, args, device) for name in args.suites]
    found = [shape for plan in whole for shape in plan.shapes]
    for pattern in args.only:
        if not any(_matches(shape, pattern) for shape in found):
            names = ", ".join(shape.name for shape in found)
            raise ValueError(f"--only {pattern!r} matches none of {names}")
    known = [peer for plan in whole for peer in (*plan.lineup.peers, *plan.recorded_peers)]
    known = list(dict.fromkeys([*known, "none"]))
    for peer in args.peers:
        if peer not in known:
            raise ValueError(f"--peers {peer!r} is not to be had here: {', '.join(known)}")

    def narrowed(plan: _Plan) -> _Plan:
        chosen = [s for s in plan.shapes if any(_matches(s, word) for word in args.only or ["*"])]
        live, recorded = (
            [peer for peer in peers if peer in (args.peers or known)]
            for peers in (plan.lineup.peers, plan.recorded_peers)
        )
        lineup = replace(plan.lineup, peers=live)
        return replace(plan, shapes=chosen, lineup=lineup, recorded_peers=recorded)

    return [plan for plan in map(narrowed, whole) if plan.shapes]


def _method(args: argparse.Namespace, device: torch.device) -> Method:
    usual = SWEEP_METHOD if args.suites == ["sweep"] else FULL_METHODS[device.type]
    usual = QUICK_METHOD if args.quick else usual
    windows = (args.window or usual.window_ms, args.window or usual.memory_window_ms)
    return Method(*windows, args.rounds or usual.rounds)


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the run, so that minutes of measurement are not lost to a typing mistake."""
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} must name a file in a folder that exists, not {path}")
        if path and any(path.resolve() == source.resolve() for source in args.shapes):
            raise ValueError(f"{flag} would overwrite the shapes in {path}")
    if args.plot:
        if len(args.suites) > 1 or args.suites == ["sweep"]:
            raise ValueError("--plot draws one suite at a time")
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


def _measure(plan: _Plan, shape: Shape, results: Results) -> Row:
    if (seconds := shape.flops() / results.ceilings.matmul_tflops / 1e12) > _LONGEST_CALL_SECONDS:
        limit = f"the limit is {_LONGEST_CALL_SECONDS} s"
        return Row(shape, skipped=f"one call would take about {seconds:,.0f} s, and {limit}")
    return run_shape(plan.suite, shape, plan.lineup, results.method)


def _run_suite(plan: _Plan, results: Results, save: Callable[[], None]) -> None:
    suite, device = plan.suite, plan.lineup.device
    built_in, saved = shapes.built_in(suite, device), 0.0
    with _progress_bar() as progress:
        task = progress.add_task(suite.name, total=len(plan.shapes))
        for shape in plan.shapes:
            progress.update(task, description=shape.name)
            row = _measure(plan, shape, results)
            for peer in plan.recorded_peers if row.entries and shape in built_in else ():
                if microseconds := suite.recorded[peer].get(shape.name):
                    row.entries.insert(1, Entry(peer, microseconds=microseconds, recorded=True))
            results.rows.append(row)
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                save()
                saved = time.monotonic()
            progress.advance(task)
            if is_lost(device):
                return
    if plan.times_the_host and not any(row.error for row in results.rows):
        results.host_microseconds = time_the_host(suite, plan.lineup)


def run(args: argparse.Namespace) -> int:
    device = torch.device("cpu") if args.cpu else default_device()
    plans, method = _plans(args, device), _method(args, device)
    is_sweep = args.suites == ["sweep"]
    _check_outputs(args)

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    if device.type == "cpu":
        which = "your shapes" if args.shape or args.shapes else "CPU-sized shapes"
        console.print(f"{'As asked' if args.cpu else 'No GPU is usable'}: {which} run on the CPU.")

    ceilings = measure_ceilings(device, method.window_ms)
    everything: list[Results] = []

    def save() -> None:
        if args.json:
            suites = [report.as_json(results) for results in everything]
            content = suites if len(args.suites) > 1 or is_sweep else suites[0]
            args.json.write_text(json.dumps(content, indent=1) + "\n")

    try:  # A run that is cut short still shows, and saves, what it has measured.
        for plan in plans:
            everything.append(Results(plan.suite.name, device_name(device), ceilings, method))
            try:
                _run_suite(plan, everything[-1], save)
            finally:
                save()
                report.show(everything[-1], console)
            if is_lost(device):
                console.print("The device is lost to this process, so no later row has run.")
                return 1
    finally:
        if is_sweep:
            report.show_sweep(everything, console)

    rows = [row for results in everything for row in results.rows]
    if any(row.is_wrong for row in rows):
        return 1
    if not any(row.time for row in rows):
        raise ValueError("none of the shapes could be run")
    if args.plot:
        from tilewright.bench import plot

        plot.draw(everything[0], args.plot)
    return 0
