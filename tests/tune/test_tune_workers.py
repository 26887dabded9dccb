"""Real processes: several workers, ranks on loopback, and runs that are cut short."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from tuning import COMMAND, QUICK, entries_in, size_line

from tilewright.tune import ranks
from tilewright.tune.tasks import Outcome
from tilewright.tune.workers import WorkerLostError, deal

SIZES = 8
FILES = ["--cpu", "--gemm_size_file", "sizes.yaml", "--o", "results.yaml"]
GATE = """
import itertools, os, sys
from tilewright import cli
from tilewright.tune.workers import Process

def carry_out(self, task, turns=itertools.count(), carry_out=Process.carry_out):
    if next(turns) == int(sys.argv[1]):
        os.read(0, 1)
    return carry_out(self, task)

Process.carry_out = carry_out
sys.exit(cli.main(sys.argv[2:]))
"""


def pausing_after(sizes):
    """The command, whose own worker then waits until its input is closed."""
    return [sys.executable, "-c", GATE, str(sizes), "tune", *FILES, *QUICK]


@pytest.fixture(autouse=True)
def sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes.yaml").write_text("".join(size_line(m + 1) for m in range(SIZES)))


@contextmanager
def running(words, **options):
    """In a process group of its own, which ends with the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, start_new_session=True, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def heed_ctrl_c():
    """A shell's background jobs ignore it, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_for_two_sizes(process):
    assert any(line.startswith("[2/") for line in process.stdout)


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [
        int(pid) for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()
    ]


def finished():
    return [entry for entry in entries_in(Path("results.yaml")) if entry.winner]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Fake:
    def __init__(self, lives, start):
        self.lives, self.done, self.start = lives, [], start

    def carry_out(self, task):
        if not self.done:
            self.start.wait()
        if len(self.done) == self.lives:
            raise WorkerLostError("gone")
        self.done.append(task)
        return Outcome(task)


def fakes(*lives):
    """Workers that are lost after so many tasks. None begins until each has a batch."""
    start = threading.Barrier(len(lives))
    return [Fake(count, start) for count in lives]


def test_a_batch_stays_with_its_worker():
    workers = fakes(12, 12)
    assert len(list(deal(range(12), workers, jobs=3))) == 12
    for worker in workers:
        assert worker.done == [first + i for first in worker.done[::4] for i in range(4)]


def test_a_lost_workers_sizes_go_to_the_others():
    news = list(deal(range(12), fakes(1, 12), jobs=2))
    assert sorted(item.task for item in news if isinstance(item, Outcome)) == list(range(12))
    assert len(news) == 13
    with pytest.raises(WorkerLostError):
        list(deal(range(12), fakes(1, 2), jobs=None))


@pytest.mark.parametrize(("pulses", "seconds"), [(0, 600), (1, 60)])
def test_a_silent_rank_counts_as_lost_but_gets_longer_to_start(pulses, seconds, monkeypatch):
    clock, store = SimpleNamespace(monotonic=itertools.count().__next__), dist.HashStore()
    clock.sleep = lambda _: None
    monkeypatch.setattr(ranks, "time", clock)
    store.add("pulse/1", pulses)
    with pytest.raises(WorkerLostError, match=f"rank 1 has been silent for {seconds} s"):
        ranks.Rank(SimpleNamespace(store=store, rank=0), 1).device()
    assert seconds < clock.monotonic() < seconds + 10


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_a_stopped_run_resumes(how):
    with running(pausing_after(2), preexec_fn=heed_ctrl_c) as process:
        wait_for_two_sizes(process)
        if how == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        rest = process.stdout.read()  # The worker too must end, to close the pipe.
        process.wait()
    assert process.returncode == (-signal.SIGKILL if how == "kill" else 130)
    assert "Traceback" not in rest
    earlier = finished()
    assert len(earlier) == 2

    done = subprocess.run([*COMMAND, *FILES, *QUICK], capture_output=True, check=True)
    assert done.stdout.count(b" us, ") == SIZES - len(earlier)
    assert len(finished()) == SIZES
    assert finished()[: len(earlier)] == earlier


@pytest.mark.slow
def test_a_workers_crash_costs_one_size():
    with running(pausing_after(2)) as process:
        wait_for_two_sizes(process)
        (worker,) = workers_of(process)
        os.kill(worker, signal.SIGKILL)
        process.stdin.close()
        rest = process.stdout.read()
        assert (process.wait(), rest.count("its worker crashed: Killed")) == (1, 1)
    assert len(finished()) == SIZES - 1


@pytest.mark.slow
def test_two_workers_share_the_sizes():
    words = [*COMMAND, *FILES, *QUICK, "--gpu_ids", "0,3", "--jobs", "4", "--num_threads", "32"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "on 2 x CPU" in done.stdout
    assert [entry.size.m for entry in finished()] == list(range(1, SIZES + 1))


@pytest.mark.slow
def test_ranks_under_torchrun_write_one_file():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with running([*launcher, *address, *COMMAND[1:], *FILES, *QUICK]) as process:
        out, _ = process.communicate()
    assert (process.returncode, out.count(" us, "), "on 2 x CPU" in out) == (0, SIZES, True), out
    assert len(finished()) == SIZES
    assert sorted(path.name for path in Path().iterdir()) == ["results.yaml", "sizes.yaml"]


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_only_rank_0_needs_the_files(sound):
    """Rank 1 is as on another machine. A mistake on rank 0 ends both."""
    if not sound:
        Path("sizes.yaml").write_text("- {M: 1}")
    Path("elsewhere").mkdir()
    job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    with (
        running(pausing_after(0), env=job | {"RANK": "0"}) as first,
        running([*COMMAND, *FILES, *QUICK], env=job | {"RANK": "1"}, cwd="elsewhere") as second,
    ):
        if sound:  # Rank 0's own worker does nothing, until rank 1 has done all but one size.
            assert any(line.startswith(f"[{SIZES - 1}/") for line in first.stdout)
            first.stdin.close()
        assert (first.wait(), second.wait()) == (0 if sound else 2, 0)
    assert not list(Path("elsewhere").iterdir())
    assert not sound or len(finished()) == SIZES
