"""What a child does: it loads one entry, and calls it on request.

It holds no answers and awards no points. Requests and replies are JSON lines on a socket of their
own, so whatever the entry prints is only log.
"""

import math
import numbers
import os
import socket
import sys
import traceback
from json import dumps, loads
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilewright.judge.devices import open_device
from tilewright.judge.errors import EntryError
from tilewright.judge.problems import view
from tilewright.judge.process import Job
from tilewright.judge.suite import Case
from tilewright.judge.watch import Watch

_TENSOR = torch.Tensor
Reply = dict[str, Any]


class Worker:
    """Each public method serves the request of its name."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._device = open_device(job.device)
        self._device.attach(job.memory_limit)
        self._buffers = [opener(*arguments) for opener, arguments in job.buffers]
        self._watch = Watch(self._device, job.allowed, self._buffers[3][:128])
        self._entry: Any = ModuleType("submission")
        self._case = Case((1, 1, 1, 1))
        self._tiling = (1, 1)

    def ready(self) -> Reply:
        """Answers once the imports above are done, so that they are not on the entry's clock."""
        return {}

    def load(self) -> Reply:
        """Runs the very source that the static check read."""
        if self._job.source is None:
            self._entry.attention = lambda *arguments: self._device.vendor_attention(*arguments[:5])
            self._entry.get_tiling = lambda *_: (1, 1)
            return {}
        self._watch.ban_libraries()
        sys.argv = [self._job.path]
        os.chdir(Path(self._job.path).parent)
        sys.path.append(str(Path.cwd()))
        sys.modules["submission"] = self._entry
        self._entry.__file__ = self._job.path
        exec(compile(self._job.source, self._job.path, "exec"), vars(self._entry))
        _mend_triton_interpreter()
        for name in ("attention", "get_tiling"):
            if not callable(getattr(self._entry, name, None)):
                raise EntryError(f"the file defines no function named {name}")
        return {}

    def select(self, shape: list[int], **fields: Any) -> Reply:
        """Makes a case current, and asks the entry for its tile."""
        batch, heads, length, dim = shape
        self._case = Case((batch, heads, length, dim), **fields)
        tiling = self._entry.get_tiling(*shape, self._case.causal)
        match tiling:
            case (rows, columns) if _is_tile_size(rows) and _is_tile_size(columns):
                self._tiling = (int(rows), int(columns))
                return {"rows": self._tiling[0], "columns": self._tiling[1]}
        raise EntryError(f"get_tiling must return two positive integers, not {tiling!r}")

    def start(self) -> Reply:
        """Begins a trace."""
        self._watch.start()
        return {}

    def call(self) -> Reply:
        """Runs attention once, on whatever the judge has laid out."""
        case = self._case
        q, k, v, destination = (view(buffer, case) for buffer in self._buffers)
        output = self._entry.attention(q, k, v, case.causal, case.sm_scale, *self._tiling)
        if type(output) is not _TENSOR:  # A subclass could put off its work until it is read.
            raise EntryError(f"attention must return a torch.Tensor, not {type(output).__name__}")
        for name in ("shape", "device"):
            given, needed = getattr(output, name), getattr(destination, name)
            if given != needed:
                raise EntryError(f"the output's {name} is {given}, and must be {needed}")
        if not output.dtype.is_floating_point:  # Delivery casts any other to the inputs' type.
            raise EntryError(f"the output's dtype is {output.dtype}, and must be floating point")
        self._watch.deliver(output, destination)
        return {}

    def stop(self) -> Reply:
        """Ends the trace. After a device fault this fails, and the judge starts a new child."""
        return self._watch.stop()


def _mend_triton_interpreter() -> None:
    """Under NumPy 2.4, Triton 3.6's interpreter fails on any loop with a bound known at run time.

    Nearly every attention kernel has one, and its author is not to blame.
    """
    interpreter: Any = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None or not sys.modules["triton"].__version__.startswith("3.6."):
        return
    original = interpreter._patch_lang_tensor

    def patch(tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _is_tile_size(value: object) -> bool:
    """A float will do, such as N / 2. It is cut to an integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return 1 <= float(value) < math.inf


def _answer(worker: Worker, request: dict[str, Any]) -> Reply:
    try:
        reply: Reply = getattr(worker, request["do"])(**request["with"])
    except EntryError as error:
        return {"error": str(error)[:1000]}
    except BaseException as error:  # sys.exit too.
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"[:1000]}
    return reply


def serve(worker: Worker, channel: socket.socket) -> None:
    """Answers each request on the channel."""
    for line in channel.makefile("rb"):
        request = loads(line)
        reply = _answer(worker, request) | {"token": request["token"]}
        channel.sendall(dumps(reply).encode() + b"\n")
