"""Carries out one task on one device. The search and the timing are the library's."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor

from tilewright._calls import OPERATIONS
from tilewright._measuring.device import default_device, free_bytes, never_run_on
from tilewright._native import install_tuning, library
from tilewright._tuning.entries import Entry, Tiling, Winner
from tilewright._tuning.sizes import Gemm
from tilewright.tune import never_run, workloads
from tilewright.tune.tasks import Action, Effort, Measurement, Outcome, Seat, Task

_MOST_COPIES = 1024
_LAUNCHES_A_RACE = 40  # Of one slow operator, with room to spare.


def device_of(seat: Seat) -> torch.device:
    if seat.gpu is None or default_device().type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", seat.gpu)


def take_seat(seat: Seat) -> torch.device:
    """Sets this process up to work on the seat's device."""
    cores = len(os.sched_getaffinity(0))
    share = min(torch.get_num_threads(), max(cores // seat.neighbours, 1))
    torch.set_num_threads(min(seat.threads, cores) if seat.threads else share)
    if (device := device_of(seat)).type == "cpu":
        return device
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no GPU {seat.gpu}: this process sees {count}, numbered from 0")
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return device


def tuning_name(device: torch.device) -> str:
    return str(library.tuning()["tuning_name"](device.index if device.type == "cuda" else -1))


def carry_out(task: Task, device: torch.device) -> Outcome:
    job = _Job(task, device)
    try:
        job.run()
    except (torch.OutOfMemoryError, MemoryError):
        job.outcome.skipped = "too big for the device: it ran out of memory"
    except ValueError as error:
        job.outcome.skipped = " ".join(str(error).split())
    except RuntimeError as error:
        job.outcome.error = job.doing + str(error).partition("\n")[0]
    return job.outcome


def _as_native(call: workloads.Call, out: Tensor, backend: str | None) -> tuple[object, ...]:
    given = OPERATIONS[call.call].bind(*call.arguments, **call.options)
    return tuple((given | {"out": out, "backend": backend}).values())


class _Job:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self._device = task, device
        self.outcome = Outcome(task)
        self.doing = ""  # Whom to blame, if the device fails.
        self._never_run = never_run_on(device)

    def run(self) -> None:
        task = self._task
        copies = self._count_copies()
        self._require_memory(copies)
        with self._phase("making operands"):
            self._probe = self._make_call("randn")
        with self._phase("checking results"):
            self._check = workloads.make_check(self._probe)

        winner = self._if_usable(task.stored) if task.stored else None
        if task.action is not Action.COMPARE:
            winner = self.outcome.winner = self._search(copies, winner.operator if winner else None)
        if task.action is Action.COMPARE or (task.compare and winner):
            self._compare(winner)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Adds to a phase's seconds, less those of any phase within it."""
        seconds = self.outcome.seconds
        start = time.perf_counter() - sum(seconds.values())
        yield
        torch.get_device_module(self._device).synchronize()
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - sum(seconds.values()) - start

    def _make_call(self, init_type: str) -> workloads.Call:
        task = self._task
        return workloads.make_call(task.size, init_type, task.method.bias_vector, self._device)

    def _count_copies(self) -> int:
        if self._task.action is Action.COMPARE:
            return 0
        wanted = math.ceil((self._task.method.rotating_tensor << 20) / self._task.size.bytes)
        return min(max(wanted, 1), _MOST_COPIES)

    def _require_memory(self, copies: int) -> None:
        """The host's allocator does not refuse: the process would be killed later instead."""
        size = self._task.size
        needed = size.bytes * max(copies + (self._task.method.init_type != "randn"), 1)
        if isinstance(size, Gemm):  # For the check.
            needed += 10 * size.m * size.n + 8 * size.m * size.k
        if self._device.type == "cuda":
            room = torch.cuda.get_device_properties(self._device).total_memory
        else:
            room = free_bytes(self._device)
        if needed > room:
            raise ValueError(
                f"too big for the device: it needs {needed / 1e9:,.1f} GB of {room / 1e9:,.1f}"
            )

    def _if_usable(self, stored: Winner) -> Winner | None:
        reasons = install_tuning([Entry(self._task.size, winner=stored)])
        install_tuning(())
        if stored.device != tuning_name(self._device):
            reasons = [f"it is for another device, {stored.device}"]
        if stored.operator in self._task.left_out:
            reasons = [f"{stored.operator} has hung or crashed"]
        self.outcome.passed_over = "".join(reasons)
        return None if reasons else stored

    def _is_right(self, operator: str, backend: str | None) -> bool:
        self.doing = f"{operator}: "
        with self._phase("checking results"):
            out = workloads.new_output(self._probe)
            with self._watching(operator):
                self._probe.run(out=out, backend=backend)
            if fault := self._check(out):
                self.outcome.faults[operator] = fault
        self.doing = ""
        return fault is None

    def _watching(self, *operators: str, allowance: float = 0) -> AbstractContextManager[None]:
        suspects = [name for name in operators if name in self._never_run]
        return never_run.on_trial(self._device, suspects, allowance) if suspects else nullcontext()

    def _vet(self, backend: str | None) -> list[str]:
        """Checks the search's operators that have never run, and gives those that may enter."""
        task, passed = self._task, []
        names = self._probe.operators(backend=backend)
        for name in names if task.action is Action.TUNE else names[:1]:
            if name not in self._never_run or name in task.left_out:
                continue
            if not self._is_right(name, backend=name):
                continue
            if task.action is Action.TUNE:
                with self._phase("checking results"):
                    fault = never_run.random_fault(name, task.size.operation, self._device)
                if fault:
                    self.outcome.faults[name] = fault
                    continue
            passed.append(name)
        return passed

    def _race_seconds(self, vetted: list[str], backend: str | None) -> float:
        """More than a search can take, if nothing hangs."""
        names, slowest = self._probe.operators(backend=backend), 0.0
        for name in {*vetted, names[0]} - self._task.left_out:
            start = time.perf_counter()
            with self._watching(name), self._phase("searching"):
                self._probe.run(backend=name)
            slowest = max(slowest, time.perf_counter() - start)
        return len(names) * (2 * self._task.method.final_ms / 1e3 + _LAUNCHES_A_RACE * slowest)

    def _compare(self, winner: Winner | None) -> None:
        """As a user's program would make the call."""
        install_tuning([Entry(self._task.size, winner=winner)] if winner else ())
        try:
            operator = self._probe.operators()[0]
            if self._is_right(operator, backend=None):
                self.outcome.compared = operator
        finally:
            install_tuning(())

    def _search(self, copies: int, backend: str | None) -> Winner | None:
        task, method, outcome = self._task, self._task.method, self.outcome
        with self._phase("making operands"):
            is_probe = method.init_type == "randn"
            calls = [self._probe if is_probe else self._make_call(method.init_type)]
            calls += [workloads.copy_of(calls[0]) for _ in range(copies - 1)]
            pairs = [(call, workloads.new_output(call)) for call in calls]
            peer = self._peer(pairs)

        effort = Effort.EXHAUSTIVE if method.exhaustive else Effort.PRUNED
        search = OPERATIONS[self._probe.call].native.search
        assert search is not None
        vetted = self._vet(backend)
        allowance = self._race_seconds(vetted, backend) if vetted else 0

        def is_right(name: str) -> bool:
            return name in vetted if name in self._never_run else self._is_right(name, backend=name)

        with self._watching(*vetted, allowance=allowance), self._phase("searching"):
            found = search(
                tuple(_as_native(*pair, backend) for pair in pairs),
                SimpleNamespace(
                    **vars(method),
                    effort=effort if task.action is Action.TUNE else Effort.DEFAULT_ONLY,
                ),
                is_right,
                peer,
            )
        outcome.measurements = [
            Measurement(**each | {"tiling": Tiling(*each["tiling"])})
            for each in found["measurements"]
        ]
        if found["winner"] is None:
            return None
        best = outcome.measurements[found["winner"]]
        return Winner(
            device=tuning_name(self._device),
            operator=best.operator,
            tiling=best.tiling,
            flags=method.flags(),
            microseconds=best.microseconds,
            default_microseconds=best.default_microseconds if task.action is Action.TUNE else 0,
            peer_microseconds=found["peer_microseconds"],
        )

    def _peer(self, pairs: list[tuple[workloads.Call, Tensor]]) -> Callable[[int], object] | None:
        launches = [launch for pair in pairs if (launch := workloads.peer_of(*pair))]
        if not launches:
            return None
        try:
            launches[0]()  # cuBLAS takes its workspace now, and not during a capture.
        except (RuntimeError, ValueError):  # It has no kernel for these types or sizes.
            return None
        return lambda copy: launches[copy]()
