"""One run of `tilewright bench`: measure the rows, and report as they finish."""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright._measuring.device import default_device, device_name, is_lost
from tilewright._measuring.isolation import Caller, StepLostError, caller_for
from tilewright.bench import combinations, report, shapes
from tilewright.bench.ceilings import measure_ceilings
from tilewright.bench.outputs import JsonFile, check_writable
from tilewright.bench.plan import Plan, from_flags, suite_named
from tilewright.bench.runner import (
    FULL_METHODS,
    QUICK_COMBINATIONS_METHOD,
    QUICK_METHOD,
    SWEEP_METHOD,
    Entry,
    Method,
    Results,
    Row,
    run_shape,
    time_the_host,
)
from tilewright.bench.suite import Lineup, Shape

_LONGEST_CALL_SECONDS = 30
_SECONDS_BETWEEN_SAVES = 2  # A save after each of many quick rows would take longer than they do.

T = TypeVar("T")


def _method(args: argparse.Namespace, device: torch.device, quick: Method = QUICK_METHOD) -> Method:
    usual = SWEEP_METHOD if args.suites == ["sweep"] else FULL_METHODS[device.type]
    usual = quick if args.quick else usual
    windows = (args.window or usual.window_ms, args.window or usual.memory_window_ms)
    return Method(*windows, args.rounds or usual.rounds)


def _check_plot(args: argparse.Namespace) -> None:
    if len(args.suites) > 1 or args.suites == ["sweep"]:
        raise ValueError("--plot draws one suite at a time")
    check_writable("--plot", args.plot)
    if any(path and path.resolve() == args.plot.resolve() for path in (args.json, *args.shapes)):
        raise ValueError(f"--plot would overwrite {args.plot}, which another flag names")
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


def _run_row(suite: str, lineup: Lineup, shape: Shape, method: Method) -> Row:
    return run_shape(suite_named(suite), shape, lineup, method)


def _time_the_host(suite: str, lineup: Lineup) -> dict[str, float]:
    return time_the_host(suite_named(suite), lineup)


class _Survivors:
    """Does a plan's work. Once an operator has hung or crashed, the work goes on without it."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.lost: dict[str, str] = {}

    def call(self, work: Callable[..., T], plan: Plan, where: str, *arguments: object) -> T:
        while True:
            lineup = replace(plan.lineup, lost=self.lost)
            try:
                return self._caller.call(work, plan.suite.name, lineup, *arguments)
            except StepLostError as lost:
                if not (culprits := set(lost.step.operators) - self.lost.keys()):
                    raise
                self.lost |= {name: f"{name} {lost}, in {where}" for name in culprits}


def _measure(plan: Plan, shape: Shape, results: Results, survivors: _Survivors) -> Row:
    if (seconds := shape.flops() / results.ceilings.matmul_tflops / 1e12) > _LONGEST_CALL_SECONDS:
        limit = f"the limit is {_LONGEST_CALL_SECONDS} s"
        return Row(shape, skipped=f"one call would take about {seconds:,.0f} s, and {limit}")
    try:
        return survivors.call(_run_row, plan, shape.name, shape, results.method)
    except StepLostError as lost:
        return Row(shape, error=f"its worker {lost}")


def _run_suite(
    plan: Plan, results: Results, survivors: _Survivors, save: Callable[[], None]
) -> None:
    suite, device = plan.suite, plan.lineup.device
    built_in, saved = shapes.built_in(suite, device) if plan.recorded_peers else [], 0.0
    with _progress_bar() as progress:
        task = progress.add_task(suite.name, total=len(plan.shapes))
        for shape in plan.shapes:
            progress.update(task, description=shape.name)
            row = _measure(plan, shape, results, survivors)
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
        try:
            results.host_microseconds = survivors.call(_time_the_host, plan, "the host's timing")
        except StepLostError as lost:
            results.rows.append(Row(suite.probes[device.type], error=f"its worker {lost}"))


def run(args: argparse.Namespace) -> int:
    device = torch.device("cpu") if args.cpu else default_device()
    plans = from_flags(args, device)
    has_never_run = any(plan.lineup.never_run for plan in plans)
    with closing(caller_for(args.time_limit, has_never_run)) as caller:
        return _run_plans(args, device, plans, _Survivors(caller))


def _run_plans(
    args: argparse.Namespace, device: torch.device, plans: list[Plan], survivors: _Survivors
) -> int:
    method = _method(args, device)
    is_sweep = args.suites == ["sweep"]
    output = JsonFile(args.json) if args.json else None
    if args.plot:
        _check_plot(args)

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    if device.type == "cpu":
        which = "your shapes" if args.shape or args.shapes else "CPU-sized shapes"
        console.print(f"{'As asked' if args.cpu else 'No GPU is usable'}: {which} run on the CPU.")

    ceilings = measure_ceilings(device, method.window_ms)
    everything: list[Results] = []

    def all_rows() -> list[Row]:
        return [row for results in everything for row in results.rows]

    def save() -> None:
        if output and not all(row.skipped for row in all_rows()):
            suites = [report.as_json(results) for results in everything]
            output.dump(suites if len(args.suites) > 1 or is_sweep else suites[0])

    finished = False
    try:  # A run that is cut short still shows, and saves, what it has measured.
        for plan in plans:
            is_combinations = plan.suite is combinations.SUITE
            own = _method(args, device, QUICK_COMBINATIONS_METHOD) if is_combinations else method
            everything.append(Results(plan.suite.name, device_name(device), ceilings, own))
            try:
                _run_suite(plan, everything[-1], survivors, save)
            finally:
                save()
                report.show(everything[-1], console)
            if is_lost(device):
                console.print("The device is lost to this process, so no later row has run.")
                return 1
        finished = any(row.entries for row in all_rows())
    finally:
        try:
            if is_sweep:
                report.show_sweep(everything, console)
        finally:
            if output:
                output.close(finished)

    rows = all_rows()
    for cause in survivors.lost.values():
        console.print(f"FAILED: {cause}")
    if survivors.lost or any(row.is_wrong for row in rows):
        return 1
    if not any(row.time for row in rows):
        raise ValueError("none of the shapes could be run")
    if args.plot:
        from tilewright.bench import plot

        plot.draw(everything[0], args.plot)
    return 0
