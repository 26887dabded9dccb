"""The judge's handle on a child process.

A child is frozen with SIGSTOP except while it serves a request. So no thread of it can start on
inputs before the clock does, finish after it, or slow the reference down. The signals go to its
process group, which nothing in a sandbox can leave.
"""

import contextlib
import fcntl
import json
import logging
import mmap
import os
import pickle
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.judge.errors import EntryError, JudgeError
from tilewright.judge.sandbox import ADVICE, Sandbox

log = logging.getLogger(__package__)

_POLL_SECONDS = 0.1
_STARTUP_SECONDS = 3600  # Only against a hang: on a busy machine, importing torch can take minutes.
_DYING_SECONDS = 60  # A process that is stuck in a driver never ends.
_MOST_REPLY_BYTES = 1 << 16
_MOST_OUTPUT_BYTES = 256 << 20
_LOGGED_OUTPUT_BYTES = 1 << 18


@dataclass(frozen=True)
class Job:
    """All that a child is told. With no source, it runs the vendor's attention."""

    path: str
    source: bytes | None
    device: str
    buffers: list[tuple[Any, tuple[Any, ...]]]
    allowed: frozenset[str]
    memory_limit: int


@dataclass
class Budget:
    """The seconds that an entry may run in all, over however many children it takes."""

    limit: float
    spent: float = 0.0


def one_line(text: str) -> str:
    """Text from an entry, made fit to quote in a comment or on a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))[:300]


class Child:
    """A worker, and whatever processes it starts."""

    def __init__(
        self,
        job: Job,
        budget: Budget,
        descriptors: Sequence[int],
        environment: Mapping[str, str],
        sandbox: Sandbox | None,
    ) -> None:
        self.alive = True
        self.last_seconds = 0.0  # How long the child was thawed for the last request.
        self._memory_limit = job.memory_limit
        self._budget = budget
        self._ready = False
        self._confined = sandbox is not None
        self._last_words = ""
        self._next_poll = 0.0
        self._logged = 0
        self._resources = contextlib.ExitStack()
        self._output = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._channel, theirs = socket.socketpair()
        self._resources.enter_context(self._channel)
        with theirs, tempfile.TemporaryFile() as job_file:
            pickle.dump(sandbox, job_file)
            pickle.dump(job, job_file)
            job_file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", f"{__package__}.child", str(theirs.fileno())],
                stdin=job_file,
                stdout=self._output,
                stderr=self._output,
                cwd="/",
                env=environment,
                pass_fds=(theirs.fileno(), *descriptors),
                start_new_session=True,
            )
        self._resources.enter_context(_killed_with_the_judge(self._process.pid))

    def wait_until_ready(self) -> None:
        """Waits for the child's start-up, in which the entry has no part."""
        if not self._ready:
            try:
                self._exchange("ready", {}, Budget(_STARTUP_SECONDS))
            except EntryError as error:
                cause = f"a child could not start (see the log): {error}: {self._last_words}"
                raise JudgeError(f"{cause}. {ADVICE}" if self._confined else cause) from error
            self._ready = True

    def ask(self, action: str, **arguments: object) -> dict[str, Any]:
        """Has the worker do something. Raises EntryError if it fails, dies or passes a limit."""
        self.wait_until_ready()
        if not self.alive:
            raise EntryError("the process has ended")
        reply = self._exchange(action, arguments, self._budget)
        if "error" in reply:
            raise EntryError(one_line(str(reply["error"])))
        return reply

    def close(self) -> None:
        """Kills the child and all that it started."""
        if not self.alive:
            return
        self.alive = False
        self._signal(signal.SIGKILL)
        deadline = time.perf_counter() + _DYING_SECONDS
        while (members := list(self._members())) and time.perf_counter() < deadline:
            for member in members:  # Unconfined, build tools put their jobs in other groups.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member, signal.SIGKILL)
            time.sleep(_POLL_SECONDS / 10)
        self._process.wait()
        self._log_output()
        self._resources.close()

    def _exchange(self, action: str, arguments: object, budget: Budget) -> dict[str, Any]:
        token = secrets.token_hex(8)
        request = json.dumps({"do": action, "with": arguments, "token": token}).encode() + b"\n"
        start = time.perf_counter()
        deadline = start + budget.limit - budget.spent
        try:
            with contextlib.suppress(ConnectionError):  # Reading will say why the child is gone.
                self._channel.sendall(request)
            self._signal(signal.SIGCONT)
            line = self._read_line(deadline, budget)
            self._signal(signal.SIGSTOP)
            while not self._state(os.WSTOPPED):
                self._check_alive(deadline, budget)
                time.sleep(1e-5)
            self.last_seconds = time.perf_counter() - start
            self._check_alive(deadline, budget)
            self._check_size()
            self._log_output()
            return _parse_reply(line, token)
        except EntryError:
            self.close()
            raise
        finally:
            budget.spent += time.perf_counter() - start

    def _read_line(self, deadline: float, budget: Budget) -> bytes:
        line = b""
        while not line.endswith(b"\n") and len(line) < _MOST_REPLY_BYTES:
            if select.select([self._channel], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(ConnectionError):
                    if chunk := self._channel.recv(_MOST_REPLY_BYTES):
                        line += chunk
                        continue
                time.sleep(_POLL_SECONDS / 10)  # The channel is closed: the exit is on its way.
            self._check_alive(deadline, budget)
            self._check_size()
        return line

    def _check_alive(self, deadline: float, budget: Budget) -> None:
        if ending := self._state(os.WEXITED):
            if ending.si_code == os.CLD_EXITED:
                raise EntryError(f"the process exited with status {ending.si_status}")
            cause = f"signal {ending.si_status} ({signal.strsignal(ending.si_status)})"
            raise EntryError(f"the process crashed with {cause}")
        if time.perf_counter() > deadline:
            raise EntryError(f"timed out: the time limit is {budget.limit:g} s")

    def _check_size(self) -> None:
        if (now := time.perf_counter()) < self._next_poll:
            return
        self._next_poll = now + _POLL_SECONDS
        if sum(map(_private_bytes, self._members())) > self._memory_limit:
            raise EntryError(f"passed the memory limit of {self._memory_limit / 2**30:g} GiB")
        if os.fstat(self._output.fileno()).st_size > _MOST_OUTPUT_BYTES:
            raise EntryError(f"printed more than {_MOST_OUTPUT_BYTES >> 20} MiB")

    def _state(self, change: int) -> os.waitid_result | None:
        # The child stays unreaped until `close`, so its number cannot pass to another process.
        with contextlib.suppress(ChildProcessError):  # Asking whether a zombie has stopped.
            return os.waitid(os.P_PID, self._process.pid, change | os.WNOHANG | os.WNOWAIT)
        return None

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _members(self) -> Iterator[int]:
        """The processes in the child's session that have not ended."""
        for entry in Path("/proc").iterdir():
            with contextlib.suppress(ProcessLookupError, FileNotFoundError, PermissionError):
                if entry.name.isdecimal() and os.getsid(int(entry.name)) == self._process.pid:
                    status = (entry / "status").read_bytes()
                    if b"\nState:\tZ" not in status or b"\nThreads:\t1\n" not in status:
                        yield int(entry.name)

    def _log_output(self) -> None:
        """Copies new output to the log, marked so that it cannot pass for the judge's words."""
        descriptor = self._output.fileno()
        size = os.fstat(descriptor).st_size
        # Past its allowance, only a child's last words are kept.
        room = max(_LOGGED_OUTPUT_BYTES - self._logged, 0 if self.alive else 1 << 13)
        if size <= self._logged or room == 0:
            return
        if not self.alive and size - self._logged > room:
            log.debug("    (%d bytes of output left out)", size - self._logged - room)
            self._logged = size - room
        text = os.pread(descriptor, min(room, size - self._logged), self._logged)
        self._logged += len(text)
        lines = text.decode(errors="replace").splitlines()
        self._last_words = one_line("".join(lines[-1:]))
        log.debug("%s", "\n".join(f"    | {line}" for line in lines))


@contextlib.contextmanager
def _killed_with_the_judge(group: int) -> Iterator[None]:
    """Has the kernel kill a process group when this process ends, even by SIGKILL.

    Closing one end of a pipe signals the owner of the other, with a signal of our choice.
    """
    ends = os.pipe()
    try:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        for end in ends:
            os.close(end)


def _parse_reply(line: bytes, token: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        reply = json.loads(line)
        if isinstance(reply, dict) and reply.get("token") == token:
            return reply
    raise EntryError("wrote to the judge's result channel")


def _private_bytes(process: int) -> int:
    """Resident memory, less mapped libraries and the judge's buffers."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{process}/statm").read_text().split())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (resident - shared) * mmap.PAGESIZE
