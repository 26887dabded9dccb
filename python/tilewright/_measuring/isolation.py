"""Runs kernels that may hang or crash in a worker process, and tells which one did.

Nothing can interrupt a thread that waits for a GPU, and a fault there ends the CUDA context. So the
work goes to a process that can be killed. It announces each risky step with `watched`, and the
parent, which keeps the time, knows whom to blame when it falls silent or dies.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

TIME_LIMIT = 120  # Seconds for one step.
_SECONDS_TO_DIE = 60  # A driver can hold on to a process whose kernel does not end.

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """What a worker is doing."""

    operators: tuple[str, ...] = ()  # Those to blame.
    title: str = ""
    allowance: float = 0  # Seconds that it may take besides the time limit.


class StepLostError(Exception):
    """A worker hung, crashed or lost its device. The message says which, as in "hung: ..."."""

    def __init__(self, cause: str, step: Step | None) -> None:
        super().__init__(cause)
        self.step = step or Step()


@dataclass(frozen=True)
class _Reply:
    value: Any = None
    error: Exception | None = None  # The user's, so it is raised again in the parent.
    last_words: str = ""  # Why the worker can do no more.


# The worker's side.

_parent: Connection | None = None
_steps: list[Step | None] = [None]


def is_isolated() -> bool:
    return _parent is not None


@contextmanager
def watched(
    device: "torch.device | None", *operators: str, title: str = "", allowance: float = 0
) -> Iterator[None]:
    """Puts a step under the time limit, and waits for the device. Only a worker does either."""
    if _parent is None:
        yield
        return
    _steps.append(Step(operators, title, allowance))
    _parent.send(_steps[-1])
    try:
        yield
    finally:
        from tilewright._measuring.device import device_error

        if device and (error := device_error(device)):
            abandon(f"lost the device: {error}")
        _steps.pop()
        _parent.send(_steps[-1])


def abandon(cause: str) -> None:
    """In a worker, ends the process and blames the step that it is in."""
    if _parent is not None:
        _parent.send(_Reply(last_words=cause))
        os._exit(1)


def _serve(pipe: Connection) -> None:
    global _parent  # noqa: PLW0603 (a worker has one, for all of its life)
    _parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command decides when to stop.

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = _Reply(function(*arguments))
            except (ValueError, OSError) as error:
                reply = _Reply(error=error)
            pipe.send(reply)


# The parent's side.


class Caller:
    """Makes calls in this process, with no time limit."""

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments)

    def close(self) -> None:
        pass


class Isolated(Caller):
    """Makes calls in a worker. Once that is lost or closed, the next call starts another."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._process: BaseProcess | None = None

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Raises StepLostError, or the call's own ValueError or OSError."""
        self.submit(function, *arguments)
        value: T = self.result()
        return value

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        with suppress(ConnectionError):  # `result` will tell how it died.
            self._pipe.send((function, arguments))

    def result(self) -> Any:
        process, step = self._process, None
        assert process is not None
        while True:
            limit: float | None = self._time_limit + step.allowance if step else None
            try:
                if not self._pipe.poll(limit):
                    cause = f"hung: no result after {limit:.0f} s"
                    break
                message = self._pipe.recv()
            except (EOFError, ConnectionError):
                cause = f"crashed: {_ending(process)}"
                break
            if not isinstance(message, _Reply):
                step = message
            elif cause := message.last_words:
                break
            elif message.error:
                raise message.error
            else:
                return message.value
        self.close()
        raise StepLostError(cause, step)

    def close(self) -> None:
        """The worker holds nothing that needs saving, and may be deep in a kernel."""
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join(_SECONDS_TO_DIE)


def _ending(process: BaseProcess) -> str:
    process.join(_SECONDS_TO_DIE)
    return describe_exit(process.exitcode or 0)


def describe_exit(code: int) -> str:
    return signal.strsignal(-code) or "" if code < 0 else f"exit status {code}"


def caller_for(time_limit: float | None, has_never_run: bool) -> Caller:
    """A worker if a time limit is given, or if there are kernels that have never run."""
    return Isolated(time_limit or TIME_LIMIT) if time_limit or has_never_run else Caller()
