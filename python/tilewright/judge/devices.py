"""All that the judge knows about hardware. To add an accelerator, subclass Device and list it."""

import abc
import contextlib
import ctypes
import fcntl
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch._C._profiler import ProfilerActivity
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.judge.errors import JudgeError


@dataclass(frozen=True)
class SharedBuffer:
    """Bytes that the judge and its children all see: a child calls `opener(*arguments)`."""

    tensor: torch.Tensor
    opener: Any
    arguments: tuple[Any, ...]
    descriptors: tuple[int, ...] = ()  # For children to inherit.


class Device(abc.ABC):
    """One device, as seen by the judge and, after `attach`, by a child."""

    #: The profiler's view of the device's work. With None, the judge's own clock times a call.
    activity: ClassVar[ProfilerActivity | None] = None
    #: Environment variables for children.
    environment: ClassVar[dict[str, str]] = {}

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @abc.abstractmethod
    def describe(self) -> str:
        """The hardware and its reference, for the log."""

    @abc.abstractmethod
    def peak_flop_rate(self) -> float:
        """A rate of 16-bit arithmetic, per second, that nothing can exceed here."""

    @abc.abstractmethod
    def share(self, size: int) -> SharedBuffer:
        """Allocates memory on the device that children can open."""

    @abc.abstractmethod
    def attach(self, memory_limit: int) -> None:
        """Readies a child, before the entry loads."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all of this process's work on the device, on every stream."""

    def driver_files(self) -> list[Path]:
        """What a confined child must open in /dev to use the device."""
        return []

    def private_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Sends work to a stream that is the judge's alone, so that a trace can tell it apart."""
        return contextlib.nullcontext()

    def vendor_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, sm_scale: float
    ) -> torch.Tensor:
        """The fused attention whose time earns 60 points."""
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)


class Cpu(Device):
    """The cores that this process may use, against torch's fused attention."""

    environment: ClassVar[dict[str, str]] = {
        "CUDA_VISIBLE_DEVICES": "",
        "KINETO_LOG_LEVEL": "6",  # The profiler would report the lack of a GPU as an error.
        "OMP_WAIT_POLICY": "PASSIVE",  # Spinning threads make times erratic on a shared machine.
        "TRITON_INTERPRET": "1",
    }

    def describe(self) -> str:
        return f"{len(os.sched_getaffinity(0))} CPU cores, against torch {torch.__version__}"

    def peak_flop_rate(self) -> float:
        flop_per_cycle = 2048 if "amx_tile" in Path("/proc/cpuinfo").read_text() else 256
        return len(os.sched_getaffinity(0)) * flop_per_cycle * 6e9

    def share(self, size: int) -> SharedBuffer:
        descriptor = os.memfd_create("tilewright-judge", os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        # A child that shrank the file would kill the judge with SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return SharedBuffer(_map_file(descriptor), _map_file, (descriptor,), (descriptor,))

    def attach(self, memory_limit: int) -> None:
        """The judge itself polls a child's host memory."""

    def synchronize(self) -> None:
        """CPU operators return when they are done."""


def _map_file(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


class Cuda(Device):
    """An NVIDIA GPU, against cuDNN."""

    activity = ProfilerActivity.CUDA
    # CUPTI stays attached between traces, so that streams keep their numbers.
    environment: ClassVar[dict[str, str]] = {"TEARDOWN_CUPTI": "0", "TRITON_INTERPRET": "0"}

    def __init__(self, where: torch.device) -> None:
        super().__init__(torch.device("cuda", where.index or 0))
        if self.where.index >= torch.cuda.device_count():
            raise JudgeError(f"--device {where}: torch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(self.where)
        self._properties = torch.cuda.get_device_properties(self.where)
        self._wait = torch._C._cuda_synchronize  # Bound before an entry can replace it.
        self._stream: torch.cuda.Stream | None = None

    def describe(self) -> str:
        return f"{self._properties.name}, against cuDNN {torch.backends.cudnn.version()}"

    def peak_flop_rate(self) -> float:
        gpu = self._properties  # The fastest multiprocessor of each generation, at full clock.
        flop_per_cycle = {7: 1024, 8: 2048, 9: 4096}.get(gpu.major, 16384)
        return float(gpu.multi_processor_count * flop_per_cycle * gpu.clock_rate * 1e3)

    def share(self, size: int) -> SharedBuffer:
        tensor = torch.zeros(size, dtype=torch.uint8, device=self.where)
        opener, arguments = reduce_tensor(tensor)
        # Children are killed, and so never hand the memory back. The judge outlives them all.
        torch.UntypedStorage._release_ipc_counter_cuda(*arguments[-4:-2])
        return SharedBuffer(tensor, opener, arguments)

    def attach(self, memory_limit: int) -> None:
        share = min(1.0, memory_limit / self._properties.total_memory)
        torch.cuda.set_per_process_memory_fraction(share, self.where)
        # Not from torch's pool of 32 streams, which would come round to the entry as well.
        handle = ctypes.c_void_p()
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
        self._stream = torch.cuda.ExternalStream(handle.value, self.where)

    def synchronize(self) -> None:
        self._wait()

    def driver_files(self) -> list[Path]:
        return [*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")]  # The latter is WSL's.

    def private_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def vendor_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, sm_scale: float
    ) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = super().vendor_attention(q, k, v, causal, sm_scale)
        if not output.is_contiguous():  # Rearranging it would count as the reference's time.
            raise JudgeError("cuDNN's output is not contiguous")
        return output


_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def open_device(name: str | None) -> Device:
    """The device of this name, such as "cuda:1". With no name, the GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in _KINDS or not (index.isdecimal() or name == kind):
        raise JudgeError(f"--device {name}: the devices are {', '.join(_KINDS)} and cuda:N")
    return _KINDS[kind](torch.device(name))
