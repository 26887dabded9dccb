"""Worker processes, and the dealing of tasks among them."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Protocol

from tilewright._measuring.isolation import Isolated, StepLostError
from tilewright._tuning import VARIABLE
from tilewright.tune.tasks import Outcome, Seat, Task


class WorkerLostError(OSError):
    """A worker can take no more tasks. The one that it was given may go to another."""


class Worker(Protocol):
    def device(self) -> str:
        """The name under which its results are stored. This waits until it is ready."""

    def carry_out(self, task: Task) -> Outcome: ...

    def close(self) -> None: ...


def _sit_down(seat: Seat) -> str:
    """The worker's first call, which gives its device's name."""
    os.environ.pop(VARIABLE, None)
    try:
        from tilewright.tune import measure

        return measure.tuning_name(measure.take_seat(seat))
    except (RuntimeError, ImportError) as error:
        raise ValueError(str(error)) from None


def _work(task: Task, seat: Seat) -> tuple[Outcome, bool]:
    """Also says whether the device is lost to the worker."""
    from tilewright._measuring.device import is_lost
    from tilewright.tune import measure

    device = measure.device_of(seat)
    return measure.carry_out(task, device), is_lost(device)


class Process:
    """A worker on this machine. After a crash, a new process takes its place.

    An operator that has never run may hang or crash it. The size is then tuned again without that
    operator, and so are all later ones.
    """

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._closed = False
        self._left_out: frozenset[str] = frozenset()
        self._worker = Isolated(seat.time_limit)
        self._start()

    def _start(self) -> None:
        self._worker.close()
        self._worker.submit(_sit_down, self._seat)
        self._device: str | None = None
        self._is_spent = False

    def device(self) -> str:
        if self._device is None:
            try:
                self._device = str(self._worker.result())
            except StepLostError as lost:
                raise WorkerLostError(f"as it started, a worker {lost}") from None
            except ValueError as error:
                raise WorkerLostError(str(error)) from None
        return self._device

    def carry_out(self, task: Task) -> Outcome:
        casualties: dict[str, str] = {}
        while True:
            try:
                outcome = self._attempt(replace(task, left_out=self._left_out))
            except StepLostError as lost:
                if culprits := set(lost.step.operators) - self._left_out:
                    self._left_out |= culprits
                    casualties |= dict.fromkeys(sorted(culprits), str(lost))
                    continue
                outcome = Outcome(task, error=f"its worker {lost}")
            return replace(outcome, task=task, casualties=casualties)

    def _attempt(self, task: Task) -> Outcome:
        if self._closed:
            raise WorkerLostError("the worker has been stopped")
        if self._is_spent:
            self._start()
        self.device()
        self._is_spent = True  # Unless it answers otherwise.
        outcome, self._is_spent = self._worker.call(_work, task, self._seat)
        return outcome

    def close(self) -> None:
        self._closed = True
        self._worker.close()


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
