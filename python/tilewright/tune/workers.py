"""Worker processes, and the dealing of tasks among them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Empty, SimpleQueue
from typing import Protocol

from tilewright._tuning import VARIABLE
from tilewright.tune.tasks import Outcome, Seat, Task


class WorkerLostError(OSError):
    """A worker can take no more tasks. The one that it was given may go to another."""


class Worker(Protocol):
    def device(self) -> str:
        """The name under which its results are stored. This waits until it is ready."""

    def carry_out(self, task: Task) -> Outcome: ...

    def close(self) -> None: ...


def _serve(pipe: Connection, seat: Seat) -> None:
    """The worker's side. It first sends its device's name, or the error that keeps it from work."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command decides when to stop.
    os.environ.pop(VARIABLE, None)

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        from tilewright._measuring.device import is_lost
        from tilewright.tune import measure

        device = measure.take_seat(seat)
        pipe.send(measure.tuning_name(device))
    except (ValueError, RuntimeError, ImportError) as error:
        pipe.send(ValueError(str(error)))
        return
    try:
        while True:
            outcome = measure.carry_out(pipe.recv(), device)
            pipe.send((outcome, is_lost(device)))
    except (EOFError, ConnectionError):
        return


class Process:
    """A worker on this machine. After a crash, a new process takes its next task."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._closed = False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process: BaseProcess = context.Process(
            target=_serve, args=(theirs, self._seat), daemon=True
        )
        self._process.start()
        theirs.close()
        self._device: str | None = None
        self._is_spent = False

    def _ending(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        return signal.strsignal(-code) or "" if code < 0 else f"exit status {code}"

    def device(self) -> str:
        if self._device is None:
            try:
                greeting = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise WorkerLostError(f"a worker ended as it started: {self._ending()}") from None
            if isinstance(greeting, Exception):
                raise WorkerLostError(str(greeting))
            self._device = str(greeting)
        return self._device

    def carry_out(self, task: Task) -> Outcome:
        if self._closed:
            raise WorkerLostError("the worker has been stopped")
        if self._is_spent:
            self._process.kill()
            self._process.join()
            self._start()
        self.device()
        outcome: Outcome
        try:
            self._pipe.send(task)
            outcome, self._is_spent = self._pipe.recv()
        except (EOFError, ConnectionError):
            outcome = Outcome(task, error=f"its worker crashed: {self._ending()}")
            self._is_spent = True
        return outcome

    def close(self) -> None:
        """It holds nothing that needs saving, and may be deep in a kernel."""
        self._closed = True
        self._process.kill()
        self._process.join()


def deal(
    tasks: Sequence[Task], workers: Sequence[Worker], jobs: int | None
) -> Iterator[Outcome | WorkerLostError]:
    """Gives outcomes as they come. Whoever is free takes the next of `jobs` batches."""
    count = min(max(jobs or len(tasks), len(workers)), len(tasks))
    batches: SimpleQueue[Sequence[Task]] = SimpleQueue()
    for number in range(count):
        batches.put(tasks[len(tasks) * number // count : len(tasks) * (number + 1) // count])
    news: SimpleQueue[Outcome | Exception] = SimpleQueue()
    finished = threading.Event()

    def feed(worker: Worker) -> None:
        while not finished.is_set():  # A batch may yet come back from a worker that is lost.
            try:
                batch = batches.get(timeout=0.1)
            except Empty:
                continue
            for index, task in enumerate(batch):
                try:
                    news.put(worker.carry_out(task))
                except Exception as error:
                    news.put(error)  # First, or the run might end before it is heard.
                    batches.put(batch[index:])
                    return

    for worker in workers:
        threading.Thread(target=feed, args=(worker,), daemon=True).start()
    waiting, alive = len(tasks), len(workers)
    try:
        while waiting:
            item = news.get()
            if isinstance(item, Outcome):
                waiting -= 1
            elif isinstance(item, WorkerLostError) and alive > 1:
                alive -= 1
            else:
                raise item
            yield item
    finally:
        finished.set()
