"""Checks, then times, every contender on one shape."""

import statistics
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from tilewright.bench.device import Ceilings, free_bytes
from tilewright.bench.suite import Contender, Lineup, S, Shape, Suite
from tilewright.bench.timing import Timer, host_microseconds, input_sets, make_timer, race
from tilewright.testing.memory import poisoned_allocations

GPU_WINDOW_MS = 350
# Work that waits for memory stays under the power cap, and a CPU's clock is steadier.
SHORT_WINDOW_MS = 40
CPU_WINDOW_MS = 100
_MEMORY_BOUND_FLOPS_A_BYTE = 100
# Inputs, a temporary copy while they are drawn, and an output for each contender.
_MEMORY_MARGIN = 2.5


@dataclass
class Entry:
    """One contender's result on one shape."""

    name: str
    operator: str | None = None
    microseconds: float | None = None
    rounds: list[float] = field(default_factory=list)
    recorded: bool = False
    refusal: str | None = None
    fault: str | None = None

    @property
    def trusted_time(self) -> float | None:
        return None if self.fault else self.microseconds


@dataclass
class Row:
    shape: Shape
    entries: list[Entry] = field(default_factory=list)
    skipped: str | None = None
    error: str | None = None  # The device failed while this row ran.

    @property
    def time(self) -> float | None:
        """That of the first contender, which is ours."""
        return self.entries[0].trusted_time if self.entries else None

    @property
    def is_wrong(self) -> bool:
        return bool(self.error) or any(entry.fault and entry.operator for entry in self.entries)

    def speedup(self, entry: Entry) -> float | None:
        """How many times as fast as this entry the first one is."""
        return entry.trusted_time / self.time if self.time and entry.trusted_time else None


@dataclass
class Results:
    suite: str
    device: str
    ceilings: Ceilings
    rows: list[Row] = field(default_factory=list)
    host_microseconds: dict[str, float] = field(default_factory=dict)


def default_window(shape: Shape, device: torch.device) -> float:
    if device.type == "cpu":
        return CPU_WINDOW_MS
    memory_bound = shape.flops() < _MEMORY_BOUND_FLOPS_A_BYTE * shape.traffic()
    return SHORT_WINDOW_MS if memory_bound else GPU_WINDOW_MS


def run_shape(suite: Suite[S], shape: S, lineup: Lineup, window_ms: float, rounds: int) -> Row:
    sets = input_sets(shape.footprint(), lineup.device)
    needed, free = _MEMORY_MARGIN * sets * shape.footprint(), free_bytes(lineup.device)
    if needed > free:
        return Row(shape, skipped=f"needs {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} are free")
    try:
        case = suite.prepare(shape, lineup, sets)
        if refusal := case.contenders[0].refusal:
            return Row(shape, skipped=refusal)
        entries, timed, timers = [], [], []
        for contender in case.contenders:
            entry = Entry(contender.name, contender.operator, refusal=contender.refusal)
            entries.append(entry)
            if not entry.refusal and (entered := _enter(contender, entry, lineup.device)):
                entry.fault = case.fault(contender, entered[0])
                timed.append(entry)
                timers.append(entered[1])
        for entry, samples in zip(timed, race(timers, sets, window_ms, rounds), strict=True):
            entry.rounds, entry.microseconds = samples, statistics.mean(samples)
    except torch.OutOfMemoryError:
        return Row(shape, skipped="ran out of memory")
    except RuntimeError as error:
        return Row(shape, error=_first_line(error))

    best: dict[str, Entry] = {}
    for entry in entries:
        best[entry.name] = min(best.get(entry.name, entry), entry, key=_rank)
    return Row(shape, list(best.values()))


def _enter(
    contender: Contender, entry: Entry, device: torch.device
) -> tuple[torch.Tensor, Timer] | None:
    """A result to check and a timer, or None if a peer turns the shape down."""
    try:
        with contender.context(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each back end that it did not use.
            # In reused memory, an earlier contender's right answer could pass for ours.
            with poisoned_allocations() if contender.operator else nullcontext():
                out = contender.calls[0]()
            return out, make_timer(contender.calls, device)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        if contender.operator:
            raise
        entry.refusal = _first_line(error)
        return None


def _rank(entry: Entry) -> float:
    return entry.trusted_time or float("inf")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def time_the_host(suite: Suite[S], lineup: Lineup) -> dict[str, float]:
    """Microseconds that a call of each contender takes the host."""
    times: dict[str, float] = {}
    for contender in suite.prepare(suite.probes[lineup.device.type], lineup, 1).contenders:
        if contender.refusal or contender.name in times:
            continue
        if _enter(contender, Entry(contender.name), lineup.device):
            with contender.context():
                times[contender.name] = host_microseconds(contender.calls[0], lineup.device)
    return times
