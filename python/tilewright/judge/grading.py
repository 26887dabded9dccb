"""Grades an entry: the static check, then correctness and the probes, then performance."""

import contextlib
import logging
import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilewright.judge import report
from tilewright.judge.devices import Device
from tilewright.judge.errors import EntryError, JudgeError
from tilewright.judge.problems import Pattern, Table, probes
from tilewright.judge.process import Budget, Child, Job, one_line
from tilewright.judge.results import Outcome, Result
from tilewright.judge.sandbox import require_support
from tilewright.judge.static_check import find_violations
from tilewright.judge.suite import Case, Suite
from tilewright.judge.workspace import Confinement, Workspace

log = logging.getLogger(__package__)

#: Host time that an entry may spend on a call beyond the reference's, before it is charged.
_HOST_ALLOWANCE_SECONDS = 1e-3
_MOST_CRASHES_WITHOUT_A_PASS = 3


@dataclass
class Timing:
    """A run of calls, by the judge's clock and, on an accelerator, by the child's trace."""

    wall_seconds: list[float] = field(default_factory=list)  # Of each call.
    device_seconds: float = 0.0  # Of a call, on average.

    @property
    def host_seconds(self) -> float:
        """What a typical call took beyond its work on the device."""
        return statistics.median(self.wall_seconds) - self.device_seconds


def charge(device: Device, case: Case, reference: Timing, entry: Timing) -> tuple[float, float]:
    """Seconds a call, for the reference and the entry. Raises EntryError if they cannot be true."""
    if device.activity is None:
        times = statistics.fmean(reference.wall_seconds), statistics.fmean(entry.wall_seconds)
    else:
        if entry.device_seconds > 1.02 * statistics.fmean(entry.wall_seconds):
            raise EntryError("device work went on between calls")
        # Work that the trace lacks, such as another process's, still shows on the judge's clock.
        hidden = entry.host_seconds - max(0.0, reference.host_seconds) - _HOST_ALLOWANCE_SECONDS
        times = reference.device_seconds, entry.device_seconds + max(0.0, hidden)
    floor = case.flop / device.peak_flop_rate()
    if times[1] < floor:
        claim = f"{times[1] * 1e6:.1f} us, where this device needs at least {floor * 1e6:.1f}"
        raise EntryError(f"impossible speed: {claim}")
    return times


class _Contender:
    """An entry, or the reference, in a child that is replaced when it dies."""

    def __init__(
        self, job: Job, workspace: Workspace, time_limit: float, table: Table, device: Device
    ) -> None:
        self.crashes = 0
        self.used_banned = False
        self._job, self._workspace, self._table, self._device = job, workspace, table, device
        self._budget = Budget(time_limit)
        self._loaded = False
        self.child = self._spawn()

    def _spawn(self) -> Child:
        descriptors = [number for buffer in self._table.buffers for number in buffer.descriptors]
        environment = self._workspace.environment | self._device.environment
        return Child(self._job, self._budget, descriptors, environment, self._workspace.sandbox)

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        """The reference's failures are the judge's."""
        try:
            yield
        except EntryError as error:
            if self._job.source is None:
                raise JudgeError(f"the reference failed: {error}") from error
            raise

    def _ask(self, action: str, **arguments: object) -> dict[str, Any]:
        with self._blame():
            return self.child.ask(action, **arguments)

    def load(self) -> None:
        """Makes sure that a live child holds the entry."""
        if not self.child.alive:
            if self._budget.spent > self._budget.limit:
                raise EntryError(f"not run: the time limit of {self._budget.limit:g} s had passed")
            self.crashes += 1
            self.child, self._loaded = self._spawn(), False
        if not self._loaded:
            self._ask("load")
            self._loaded = True

    def select(self, case: Case) -> tuple[int, int]:
        """Makes a case current, and returns its tile."""
        self.load()
        match self._ask("select", **asdict(case)):
            case {"rows": int(rows), "columns": int(columns)} if rows > 0 and columns > 0:
                return rows, columns
        raise EntryError("get_tiling must return two positive integers")

    def call(self, case: Case, pattern: Pattern = Pattern.NORMAL, *, sample: bool) -> float:
        """Runs one call on new inputs, checks it, and returns its time by the judge's clock."""
        self._table.deal(case, pattern)
        self._ask("call")
        with self._blame():
            self._table.check(case, sample=sample)
        return self.child.last_seconds

    @contextlib.contextmanager
    def watched(self) -> Iterator[Timing]:
        """Traces the calls made inside. A banned operator outweighs any other failure."""
        timing = Timing()
        self._ask("start")
        try:
            yield timing
        except EntryError:
            if self.child.alive:
                self._end_trace()
            raise
        with self._blame():
            match self._end_trace():
                case {"complete": True, "device_seconds": float(total)} if 0 <= total < math.inf:
                    timing.device_seconds = total / max(1, len(timing.wall_seconds))
                case _:
                    raise EntryError("the judge's trace of the call was interrupted")

    def _end_trace(self) -> dict[str, Any]:
        try:
            trace = self.child.ask("stop")
        except EntryError as error:
            log.info("    the trace could not be read: %s", error)
            self.child.close()  # A device fault spoils every later call in the process.
            return {}
        if trace.get("banned"):
            self.used_banned = True
            raise EntryError(f"ran a banned operator: {one_line(str(trace['banned']))}")
        return trace


class Judge:
    """Grades any number of entries, one after another, on one suite and device."""

    def __init__(
        self, device: Device, suite: Suite, memory_limit: int, confinement: Confinement | None
    ) -> None:
        if confinement is not None:
            require_support()
        self._confinement = confinement
        self._device, self._suite, self._memory_limit = device, suite, memory_limit
        self._probes = probes(suite)
        cases = [*suite.correctness, *suite.performance, *(case for _, case, _ in self._probes)]
        self._table = Table(device, max(128, *(case.tensor_bytes for case in cases)))
        self._reference: _Contender | None = None

    def describe(self) -> str:
        """The suite, the device and the confinement, for the log."""
        confined = "unconfined" if self._confinement is None else "confined"
        return f"Suite {self._suite.name} on {self._device.describe()}; entries run {confined}"

    def close(self) -> None:
        """Ends the reference's process and frees the buffers."""
        self._dismiss_reference()
        self._table.close()

    def grade(self, path: str, source: bytes, allowed: Collection[str] = ()) -> Result:
        """Raises only for the judge's own faults. The entry's are in the result."""
        suite = self._suite
        result = Result(path, len(suite.correctness), self._device.describe(), suite.name)
        try:
            result.violations = find_violations(source, allowed)
            result.static_passed = not result.violations
            if result.static_passed:
                with self._workspace(Path(path), source, allowed) as workspace:
                    self._run(result, workspace, source, frozenset(allowed))
        except EntryError as error:
            result.error = f"failed to load: {one_line(str(error))}"
        except BaseException:
            self._dismiss_reference()
            raise
        return result

    def _workspace(
        self, path: Path, source: bytes, allowed: Collection[str]
    ) -> contextlib.AbstractContextManager[Workspace]:
        if self._confinement is None:
            return contextlib.nullcontext(Workspace.unconfined(path))
        return self._confinement.workspace(path, source, allowed, self._device.driver_files())

    def _contender(
        self, workspace: Workspace, source: bytes | None, allowed: frozenset[str]
    ) -> _Contender:
        buffers = [(buffer.opener, buffer.arguments) for buffer in self._table.buffers]
        # The limits are the entry's alone.
        memory, seconds = (
            (1 << 60, math.inf) if source is None else (self._memory_limit, self._suite.time_limit)
        )
        job = Job(str(workspace.entry), source, str(self._device.where), buffers, allowed, memory)
        return _Contender(job, workspace, seconds, self._table, self._device)

    def _dismiss_reference(self) -> None:
        if self._reference is not None:
            self._reference.child.close()
            self._reference = None

    def _run(
        self, result: Result, workspace: Workspace, source: bytes, allowed: frozenset[str]
    ) -> None:
        if self._suite.performance and self._reference is None:  # The two start up side by side.
            trusted = Workspace.unconfined(Path(__file__))
            self._reference = self._contender(trusted, None, frozenset({"torch"}))
        entry = self._contender(workspace, source, allowed)
        try:
            entry.load()
            if self._reference is not None:
                self._reference.load()
            self._check(entry, result)
            if self._reference is not None and not result.untimed:
                self._time(entry, self._reference, result)
        finally:
            entry.child.close()

    def _check(self, entry: _Contender, result: Result) -> None:
        for number, case in enumerate(self._suite.correctness, 1):
            outcome = Outcome(f"test {number}", case)
            if entry.crashes + 1 >= _MOST_CRASHES_WITHOUT_A_PASS and not (
                entry.child.alive or result.tests_passed
            ):
                outcome.error = "not run: the entry keeps crashing"
            else:
                _attempt(entry, outcome, Pattern.NORMAL)
            result.cases.append(outcome)
            log.info("%s", report.case_line(outcome))
        if not result.correctness_passed:
            result.untimed = "it needs every test to pass"
            return
        for name, case, pattern in self._probes:
            result.probes.append(outcome := Outcome(f"probe ({name})", case))
            _attempt(entry, outcome, pattern)
            log.info("%s", report.case_line(outcome))
        if any(outcome.error for outcome in result.probes):
            result.untimed = "it needs every probe to pass"
        elif not self._suite.performance:
            result.untimed = "skipped"

    def _time(self, entry: _Contender, reference: _Contender, result: Result) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take cores from the child.
        try:
            for number, case in enumerate(self._suite.performance, 1):
                result.timings.append(outcome := Outcome(f"shape {number}", case))
                try:
                    outcome.tiling = entry.select(case)
                    timings = self._race(case, reference, entry)
                    outcome.reference_seconds, outcome.entry_seconds = charge(
                        self._device, case, *timings
                    )
                except EntryError as error:
                    outcome.error = str(error)
                log.info("%s", report.timing_line(outcome))
        finally:
            torch.set_num_threads(threads)
        if entry.used_banned:
            result.untimed = "a banned operator ran"

    def _race(self, case: Case, reference: _Contender, entry: _Contender) -> tuple[Timing, Timing]:
        """Times both alike, in the order ABBA, so that a drifting clock rate favours neither."""
        reference.select(case)
        for contender in (entry, reference):
            with contender.watched():  # Untimed: time to compile, and a probe of this very shape.
                contender.call(case, sample=True)
                contender.call(case, Pattern.DOMINANT_KEY, sample=True)
        with reference.watched() as theirs, entry.watched() as ours:
            order = [(reference, theirs), (entry, ours)]
            for _ in range(self._suite.calls):
                for contender, timing in order:
                    timing.wall_seconds.append(contender.call(case, sample=True))
                order.reverse()
        for name, timing in (("reference", theirs), ("entry", ours)):
            wall, device = statistics.median(timing.wall_seconds), timing.device_seconds
            traced = "" if self._device.activity is None else f", device {device * 1e6:.1f} us"
            log.debug("    %s: median by the judge's clock %.1f us%s", name, wall * 1e6, traced)
        return theirs, ours


def _attempt(entry: _Contender, outcome: Outcome, pattern: Pattern) -> None:
    try:
        outcome.tiling = entry.select(outcome.case)
        with entry.watched():
            entry.call(outcome.case, pattern, sample=False)
    except EntryError as error:
        outcome.error = str(error)
