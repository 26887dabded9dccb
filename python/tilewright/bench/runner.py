"""Checks, then times, every contender on one shape."""

import statistics
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from tilewright._measuring.device import free_bytes
from tilewright._measuring.isolation import watched
from tilewright._measuring.timing import Timer, host_microseconds, input_sets, make_timer, race
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.suite import Call, Contender, Lineup, S, Shape, Suite
from tilewright.testing.memory import poisoned_allocations

_MEMORY_BOUND_FLOPS_A_BYTE = 100
# Inputs, a temporary copy while they are drawn, and an output for each contender.
_MEMORY_MARGIN = 2.5
_WINDOWS_A_TIMING = 4  # The longest timing is meant to last two.


@dataclass(frozen=True)
class Method:
    """How long each timing lasts, and how many each contender gets."""

    window_ms: float
    memory_window_ms: float  # Work that waits for memory stays under the power cap.
    rounds: int

    def window_for(self, shape: Shape) -> float:
        memory_bound = shape.flops() < _MEMORY_BOUND_FLOPS_A_BYTE * shape.traffic()
        return self.memory_window_ms if memory_bound else self.window_ms


FULL_METHODS = {"cuda": Method(350, 40, 4), "cpu": Method(100, 100, 4)}
QUICK_METHOD = Method(100, 25, 2)
SWEEP_METHOD = Method(20, 6, 2)
QUICK_COMBINATIONS_METHOD = Method(4, 2, 2)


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
    error: str | None = None  # Our call, or the device, failed while this row ran.

    @property
    def time(self) -> float | None:
        """That of the first contender, which is ours."""
        return self.entries[0].trusted_time if self.entries else None

    @property
    def is_wrong(self) -> bool:
        return bool(self.error) or any(entry.fault and entry.operator for entry in self.entries)

    @property
    def best_peer(self) -> Entry | None:
        """The fastest other library that ran here and was right."""
        peers = [e for e in self.entries if e.trusted_time and not (e.operator or e.recorded)]
        return min(peers, key=_rank, default=None)

    def speedup(self, entry: Entry) -> float | None:
        """How many times as fast as this entry the first one is."""
        return entry.trusted_time / self.time if self.time and entry.trusted_time else None


@dataclass
class Results:
    suite: str
    device: str
    ceilings: Ceilings
    method: Method
    rows: list[Row] = field(default_factory=list)
    host_microseconds: dict[str, float] = field(default_factory=dict)


def run_shape(suite: Suite[S], shape: S, lineup: Lineup, method: Method) -> Row:
    sets = input_sets(shape.working_set(), lineup.device)
    needed, free = _MEMORY_MARGIN * sets * shape.footprint(), free_bytes(lineup.device)
    if needed > free:
        return Row(shape, skipped=f"needs {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} are free")
    try:
        case = suite.prepare(shape, lineup.for_row(shape), sets)
        if refusal := case.contenders[0].refusal:
            return Row(shape, skipped=refusal)
        entries, timed, timers = [], [], []
        window = method.window_for(shape)
        for contender in case.contenders:
            entry = Entry(contender.name, contender.operator, refusal=contender.refusal)
            entries.append(entry)
            entry.fault = lineup.lost.get(contender.operator or "")
            if entry.refusal or entry.fault:
                continue
            with _watching(contender, lineup):
                entered = _enter(contender, entry, lineup)
            if entered:
                entry.fault = case.fault(contender, entered[0])
                timed.append(entry)
                timers.append(partial(_time, entered[1], contender, lineup, window))
        times = race(timers, sets, window, method.rounds)
        for entry, samples in zip(timed, times, strict=True):
            entry.rounds, entry.microseconds = samples, statistics.mean(samples)
    except torch.OutOfMemoryError:
        return Row(shape, skipped="ran out of memory")
    except (RuntimeError, TypeError, ValueError) as error:
        return Row(shape, error=_first_line(error))

    best: dict[str, Entry] = {}
    for entry in entries:
        best[entry.name] = min(best.get(entry.name, entry), entry, key=_rank)
    return Row(shape, list(best.values()))


def _watching(
    contender: Contender, lineup: Lineup, allowance: float = 0
) -> AbstractContextManager[None]:
    """Peers get no time limit, as some compile at their first call."""
    if contender.operator is None:
        return nullcontext()
    return watched(lineup.device, contender.operator, allowance=allowance)


def _time(
    timer: Timer, contender: Contender, lineup: Lineup, window_ms: float, passes: int
) -> float:
    with _watching(contender, lineup, _WINDOWS_A_TIMING * window_ms / 1e3):
        return timer(passes)


def _enter(contender: Contender, entry: Entry, lineup: Lineup) -> tuple[torch.Tensor, Timer] | None:
    """A result to check and a timer. None if a peer, or an operator that has never run, raises."""
    device = lineup.device
    try:
        with contender.context(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each back end that it did not use.
            # In reused memory, an earlier contender's right answer could pass for ours.
            with poisoned_allocations() if contender.operator else nullcontext():
                out = contender.calls[0]()
            if device.type == "cuda":
                _require_no_waiting(contender.calls[0])
            return out, make_timer(contender.calls, device)
    except Exception as error:
        if contender.operator is None:
            entry.refusal = _first_line(error)
        elif contender.operator in lineup.never_run and not isinstance(
            error, torch.OutOfMemoryError
        ):
            entry.fault = _first_line(error)
        else:
            raise
        return None


def _require_no_waiting(call: Call) -> None:
    """A capture that fails halfway leaves torch's allocator unfit for the rows after it."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _rank(entry: Entry) -> float:
    return entry.trusted_time or float("inf")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def time_the_host(suite: Suite[S], lineup: Lineup) -> dict[str, float]:
    """Microseconds that a call of each contender takes the host."""
    times: dict[str, float] = {}
    for contender in suite.prepare(suite.probes[lineup.device.type], lineup, 1).contenders:
        if contender.refusal or contender.name in times or contender.operator in lineup.lost:
            continue
        with _watching(contender, lineup):
            if _enter(contender, Entry(contender.name), lineup):
                with contender.context():
                    times[contender.name] = host_microseconds(contender.calls[0], lineup.device)
    return times
