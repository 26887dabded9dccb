"""Under torchrun, each rank lends its worker to rank 0, which alone reads and writes files.

They talk through the job's key-value store, and not through collectives, so no rank ever waits for
a slower one. Messages are pickled, as they are in torch.distributed, and for the same trusted use.
"""

import os
import pickle
import threading
import time
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from tilewright.tune.tasks import Outcome, Task
from tilewright.tune.workers import Worker, WorkerLostError

PATIENCE = 60.0  # Seconds without a pulse, after which a rank counts as lost.
PATIENCE_AT_START = 600.0  # Before its first pulse, as torch may take minutes to load.
_POLL = 0.02


class Job:
    """This rank's connection to the others. A thread keeps up its pulse."""

    def __init__(self) -> None:
        try:
            timeout = timedelta(seconds=PATIENCE_AT_START)
            store, self.rank, self.ranks = next(rendezvous("env://", timeout=timeout))
        except dist.DistError as error:
            raise OSError(f"cannot reach the other ranks: {error}") from None
        # The store outlives a restart of the ranks, and still holds their last messages.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"tilewright/tune/{attempt}"
        self.store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self._left = threading.Event()
        self._pulse = threading.Thread(target=self._beat, daemon=True)
        self._pulse.start()

    def _beat(self) -> None:
        with suppress(dist.DistError):
            self.store.add(f"pulse/{self.rank}", 1)
            while not self._left.wait(PATIENCE / 60):
                self.store.add(f"pulse/{self.rank}", 1)

    def leave(self) -> None:
        self._left.set()
        self._pulse.join()


class _Line:
    """Messages to and from one other rank, in order."""

    def __init__(self, job: Job, other: int) -> None:
        self._store, self._other = job.store, other
        self._outgoing = (f"{job.rank}>{other}/{number}" for number in count())
        self._incoming = (f"{other}>{job.rank}/{number}" for number in count())
        self._pulse, self._heard = 0, time.monotonic()
        self._own_farewell = f"{job.rank}>{other}/farewell"
        self._their_farewell = f"{other}>{job.rank}/farewell"

    def send(self, message: object) -> None:
        try:
            self._store.set(next(self._outgoing), pickle.dumps(message))  # type: ignore[arg-type]
        except dist.DistError as error:
            raise WorkerLostError(f"rank {self._other} cannot be reached: {error}") from None

    def receive(self) -> Any:
        """Raises EOFError if the other rank has hung up."""
        key = next(self._incoming)
        try:
            while not self._store.check([key]):
                if self._store.check([self._their_farewell]) and not self._store.check([key]):
                    raise EOFError
                self._pause()
            return pickle.loads(self._store.get(key))
        except dist.DistError as error:
            raise WorkerLostError(f"rank {self._other} cannot be reached: {error}") from None

    def _pause(self) -> None:
        time.sleep(_POLL)
        if (pulse := self._store.add(f"pulse/{self._other}", 0)) != self._pulse:
            self._pulse, self._heard = pulse, time.monotonic()
        patience = PATIENCE if pulse else PATIENCE_AT_START
        if time.monotonic() - self._heard > patience:
            raise WorkerLostError(f"rank {self._other} has been silent for {patience:.0f} s")

    def hang_up(self, wait: bool) -> None:
        with suppress(dist.DistError, WorkerLostError):
            self._store.set(self._own_farewell, "")
            while wait and not self._store.check([self._their_farewell]):
                self._pause()


class Rank:
    """Another rank's worker, as rank 0 sees it."""

    def __init__(self, job: Job, rank: int) -> None:
        self._line, self._rank = _Line(job, rank), rank
        self._device: str | None = None
        self._is_busy = False

    def _answer(self) -> Any:
        try:
            answer = self._line.receive()
        except EOFError:
            raise WorkerLostError(f"rank {self._rank} has left") from None
        if isinstance(answer, WorkerLostError):
            raise WorkerLostError(f"rank {self._rank}: {answer}")
        return answer

    def device(self) -> str:
        self._device = self._device or self._answer()
        return self._device

    def carry_out(self, task: Task) -> Outcome:
        self._is_busy = True
        self._line.send(task)
        outcome: Outcome = self._answer()
        self._is_busy = False
        return outcome

    def close(self) -> None:
        """The store may live in this process, so an idle rank gets the time to read this."""
        self._line.hang_up(wait=not self._is_busy)


def lend(job: Job, worker: Worker) -> None:
    """Serves rank 0 until it hangs up."""
    line = _Line(job, 0)
    try:
        line.send(worker.device())
        while True:
            line.send(worker.carry_out(line.receive()))
    except EOFError:
        return
    except WorkerLostError as error:
        with suppress(WorkerLostError):
            line.send(error)
        raise
    finally:
        job.leave()
        line.hang_up(wait=False)
