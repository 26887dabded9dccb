"""Which rows a run of `tilewright bench` has, and who takes part in them."""

import argparse
import importlib
from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from tilewright._measuring.device import device_name, never_run_on
from tilewright.bench import combinations, shapes, sweep
from tilewright.bench.suite import Lineup, S, Shape, Suite

_RECORDED_ON = "H100 80GB HBM3"
_OUR_OWN_PEERS = ("invariant", "cascade")
_MOST_NAMES = 500
_SWEEP_COUNTS = {"cuda": 200, "cpu": 20}


@dataclass(frozen=True)
class Plan:
    """One suite's part of a run."""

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


def suite_named(name: str) -> Suite[Any]:
    suite: Suite[Any] = importlib.import_module(f"tilewright.bench.{name}").SUITE
    return suite


def _sweep_plans(args: argparse.Namespace, device: torch.device) -> list[Plan]:
    plans = []
    drawn = sweep.draw(args.seed or 0, args.count or _SWEEP_COUNTS[device.type], device)
    for name, found in drawn.items():
        peers = [peer for peer in suite_named(name).peers(device) if peer not in _OUR_OWN_PEERS]
        lineup = Lineup(device, args.backend or [None], peers, never_run_on(device))
        plans.append(Plan(suite_named(name), found, lineup, [], times_the_host=False))
    if args.seed is None and not args.count:
        listed = combinations.every(device)
        found = [one.shape for one in (listed if args.full else combinations.covering(listed))]
        lineup = Lineup(device, args.backend or [None], [], never_run_on(device))
        plans.append(Plan(combinations.SUITE, found, lineup, [], times_the_host=False))
    return plans


def _whole_plan(name: str, args: argparse.Namespace, device: torch.device) -> Plan:
    suite = suite_named(name)
    live = suite.peers(device)
    recorded = [peer for peer in suite.recorded if peer not in live]
    return Plan(
        suite,
        _all_shapes(suite, args, device),
        Lineup(device, args.backend or [None], live, never_run_on(device)),
        recorded if _RECORDED_ON in device_name(device) else [],
    )


def from_flags(args: argparse.Namespace, device: torch.device) -> list[Plan]:
    """Each word of --only and --peers must mean something in one of the suites."""
    if args.suites == ["sweep"]:
        whole = _sweep_plans(args, device)
    else:
        whole = [_whole_plan(name, args, device) for name in args.suites]
    found = [shape for plan in whole for shape in plan.shapes]
    for pattern in args.only:
        if not any(_matches(shape, pattern) for shape in found):
            names = ", ".join(shape.name for shape in found[:_MOST_NAMES])
            names += ", ..." * (len(found) > _MOST_NAMES)
            raise ValueError(f"--only {pattern!r} matches none of {names}")
    known = [peer for plan in whole for peer in (*plan.lineup.peers, *plan.recorded_peers)]
    known = list(dict.fromkeys([*known, "none"]))
    for peer in args.peers:
        if peer not in known:
            raise ValueError(f"--peers {peer!r} is not to be had here: {', '.join(known)}")

    def narrowed(plan: Plan) -> Plan:
        chosen = [s for s in plan.shapes if any(_matches(s, word) for word in args.only or ["*"])]
        if plan.suite is combinations.SUITE:  # Each brings its twin.
            wanted = {name for shape in chosen for name in (shape.name, shape.versus)}
            chosen = [shape for shape in plan.shapes if shape.name in wanted]
        live, recorded = (
            [peer for peer in peers if peer in (args.peers or known)]
            for peers in (plan.lineup.peers, plan.recorded_peers)
        )
        lineup = replace(plan.lineup, peers=live)
        return replace(plan, shapes=chosen, lineup=lineup, recorded_peers=recorded)

    return [plan for plan in map(narrowed, whole) if plan.shapes]
