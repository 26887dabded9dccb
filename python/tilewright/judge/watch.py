"""Watches what an entry really does, inside the child: operators, libraries and device time."""

import importlib.abc
import importlib.machinery
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

import torch

# Imported by name, so that an entry which patches torch or time changes nothing here.
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch._C._autograd import _disable_profiler, _enable_profiler, _prepare_profiler
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from tilewright.judge import rules
from tilewright.judge.devices import Device
from tilewright.judge.errors import JudgeError

_copy = torch._C.TensorBase.copy_
_detach = torch._C.TensorBase.detach
_sleep = time.sleep
_CLOCK_SKEW_SECONDS = 0.02  # The profiler drops device work that seems to lie outside its trace.


@dataclass(frozen=True)
class Activity:
    """One kernel, copy or fill on the device, in nanoseconds."""

    name: str
    stream: int
    start: int
    end: int

    @property
    def is_copy(self) -> bool:
        """Whether this moves bytes and computes nothing."""
        return self.name.startswith("Memcpy")


def busy_seconds(activities: Iterable[Activity]) -> float:
    """How long any of these ran: launches add up, and time shared by two streams counts once."""
    total = reached = 0
    for activity in sorted(activities, key=lambda activity: activity.start):
        total += max(0, activity.end - max(activity.start, reached))
        reached = max(reached, activity.end)
    return total * 1e-9


class Watch:
    """Traces every thread and stream of the process, and so C++ extensions too."""

    def __init__(self, device: Device, allowed: Collection[str], scratch: torch.Tensor) -> None:
        self._device = device
        self._allowed = allowed
        self._tripped: set[str] = set()
        self._deliveries = 0
        self._own_stream: int | None = None
        if device.activity is not None:  # Learns the profiler's number for the private stream.
            source = torch.zeros_like(scratch)
            device.synchronize()
            self.start()
            self.deliver(source, scratch)
            activities = self._collect()[1]
            self._own_stream = next((a.stream for a in activities if a.is_copy), None)
            if self._own_stream is None:
                raise JudgeError(f"the profiler cannot see the device's work: it saw {activities}")

    def ban_libraries(self) -> None:
        """From now on, importing a banned library gives a stand-in that reports any call."""
        banned = rules.banned_modules(self._allowed)
        for name in [name for name in sys.modules if name.partition(".")[0] in banned]:
            del sys.modules[name]
        sys.meta_path.insert(0, _TripwireImporter(banned, self._tripped.add))

    def start(self) -> None:
        """Begins a trace."""
        kinds = {ProfilerActivity.CPU, self._device.activity or ProfilerActivity.CPU}
        extras = (False,) * 5  # No shapes, memory, stacks, FLOP counts or modules.
        all_threads = _ExperimentalConfig(profile_all_threads=True)
        config = ProfilerConfig(ProfilerState.KINETO, *extras, all_threads)
        _prepare_profiler(config, kinds)
        _enable_profiler(config, kinds)
        self._deliveries = 0
        self._let_clocks_agree()

    def deliver(self, output: torch.Tensor, destination: torch.Tensor) -> None:
        """Hands over the output as it stands once the device is idle. Later work is too late."""
        self._device.synchronize()
        # Modes that the entry left on would otherwise run its code inside this copy.
        with DisableTorchFunction(), _DisableTorchDispatch(), self._device.private_stream():
            _copy(destination, _detach(output))
        self._device.synchronize()
        self._deliveries += 1

    def stop(self) -> dict[str, Any]:
        """Ends the trace, and says what it held."""
        operators, activities = self._collect()
        # Only a plain copy is free: anything else on the private stream is the entry's doing.
        charged = [a for a in activities if a.stream != self._own_stream or not a.is_copy]
        copies = operators.count("aten::copy_")
        if self._device.activity is not None:
            copies = min(copies, sum(a.stream == self._own_stream for a in activities))
        banned = set(self._tripped)
        self._tripped.clear()
        for operator in set(operators):
            namespace, qualified, name = operator.partition("::")
            if qualified and rules.is_banned_operator(namespace, name, self._allowed):
                banned.add(operator)
        return {
            "banned": ", ".join(sorted(banned)[:8]),
            "complete": copies >= self._deliveries,
            "device_seconds": busy_seconds(charged),
        }

    def _collect(self) -> tuple[list[str], list[Activity]]:
        self._device.synchronize()
        self._let_clocks_agree()
        operators, activities = [], []
        for event in _disable_profiler().events():
            if event.is_user_annotation():
                continue
            if event.device_type().name == "CPU":
                operators.append(event.name())
            else:
                stream = event.device_resource_id()
                activities.append(Activity(event.name(), stream, event.start_ns(), event.end_ns()))
        return operators, activities

    def _let_clocks_agree(self) -> None:
        if self._device.activity is not None:
            _sleep(_CLOCK_SKEW_SECONDS)


class _Tripwire(ModuleType):
    """Stands for a banned library and all in it. `test_op`'s imports load; calls do not pass."""

    def __init__(self, name: str, report: Callable[[str], None]) -> None:
        super().__init__(name)
        self.__report = report

    def __getattr__(self, name: str) -> "_Tripwire":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Tripwire(f"{self.__name__}.{name}", self.__report)

    def __call__(self, *_arguments: object, **_options: object) -> NoReturn:
        self.__report(self.__name__)
        raise RuntimeError(f"{self.__name__} belongs to a banned library")


class _TripwireImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, banned: Collection[str], report: Callable[[str], None]) -> None:
        self._banned = banned
        self._report = report

    def find_spec(
        self, fullname: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.partition(".")[0] not in self._banned:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Tripwire(spec.name, self._report)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code to run."""
