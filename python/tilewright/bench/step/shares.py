"""Divides a step's time among its launches, from the profiler's records of kernels.

Under programmatic dependent launch a kernel starts while the one before it still runs, so their
durations add up to more than the step. A launch's share is the time from the end of the kernels
before it to its own end. Those shares add up to the step.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

PARTS = ("qkv", "attention", "o", "gate_up", "down", "router", "experts", "head", "other")


class Kernel(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


@dataclass
class Share:
    """One part of a step, over all layers."""

    part: str
    calls: int
    launches: int = 0
    microseconds: float = 0.0
    kernels: dict[str, float] = field(default_factory=dict)  # Microseconds, by name.


def shares(
    kernels: Sequence[Kernel], marker: str, parts: Sequence[str], replays: int
) -> list[Share]:
    """`kernels` end with a marked pass, and then `replays` plain ones.

    Every pass lies between two kernels that have `marker` in their names. In the marked pass so
    does each call, and `parts` says what those calls are.
    """
    kernels = sorted(kernels, key=lambda kernel: kernel.start_ns)
    markers = [index for index, kernel in enumerate(kernels) if marker in kernel.name]
    in_marked = 2 * len(parts) + 2
    if len(markers) < (needed := in_marked + 2 * replays):
        raise RuntimeError(f"the profiler recorded {len(markers)} of {needed} marker kernels")
    runs = [kernels[begin + 1 : end] for begin, end in pairwise(markers[-needed:])]

    owners = ["other", *(owner for part in parts for owner in (part, "other"))]
    known = [(k.name, owner) for run, owner in zip(runs, owners, strict=False) for k in run]
    passes = runs[in_marked::2]
    # A pass that lacks some record is left out.
    names = statistics.mode(tuple(kernel.name for kernel in run) for run in passes)
    whole = [_times(run) for run in passes if tuple(kernel.name for kernel in run) == names]
    if not names:
        raise RuntimeError("the profiler recorded no kernel of the step")

    calls = Counter(parts)
    found = {part: Share(part, calls[part]) for part in PARTS}
    launches = zip(names, _parts_of(names, known), zip(*whole, strict=True), strict=True)
    for name, part, times in launches:
        share, microseconds = found[part], statistics.median(times)
        share.launches += 1
        share.microseconds += microseconds
        share.kernels[name] = share.kernels.get(name, 0.0) + microseconds
    return [share for share in found.values() if share.launches]


def _times(run: Sequence[Kernel]) -> list[float]:
    times, done = [], run[0].start_ns if run else 0
    for kernel in run:
        times.append(max(kernel.end_ns - done, 0) / 1e3)
        done = max(done, kernel.end_ns)
    return times


def _parts_of(names: Sequence[str], known: Sequence[tuple[str, str]]) -> list[str]:
    """By their order. Should the markers have changed the launches, by matching up their names."""
    if len(names) == len(known):
        return [part for _, part in known]
    parts = ["other"] * len(names)
    matcher = SequenceMatcher(None, names, [name for name, _ in known], autojunk=False)
    for here, there, length in matcher.get_matching_blocks():
        parts[here : here + length] = [part for _, part in known[there : there + length]]
    return parts
