import logging
import sys
from pathlib import Path

import pytest

from tilewright.judge import grading, worker
from tilewright.judge.errors import EntryError
from tilewright.judge.watch import Watch


@pytest.fixture(autouse=True)
def ledger():
    """Replaces the shared watch for a hung GPU: the judge sets its children their own limits."""


@pytest.fixture(autouse=True)
def judge_log(caplog):
    """A failure shows what the children printed."""
    caplog.set_level(logging.DEBUG, "tilewright.judge")


@pytest.fixture
def in_process(monkeypatch):
    """Runs workers in this process, which saves importing torch again for each.

    For entries that leave their process as they found it. Nothing is traced, and a call takes a
    second, or as long as the entry's global `seconds` says.
    """

    class Child:
        alive = True

        def __init__(self, job, *_):
            self._worker = worker.Worker(job)

        def ask(self, action, **arguments):
            with monkeypatch.context() as patch:
                patch.chdir(Path.cwd())  # Loading an entry changes it.
                reply = worker._answer(self._worker, {"do": action, "with": arguments})
            self.last_seconds = getattr(self._worker._entry, "seconds", 1.0)
            if "error" in reply:
                raise EntryError(reply["error"])
            return reply

        def close(self):
            self.alive = False

    monkeypatch.setattr(grading, "Child", Child)
    monkeypatch.setattr(Watch, "ban_libraries", lambda _: None)
    monkeypatch.setattr(Watch, "start", lambda _: None)
    monkeypatch.setattr(Watch, "stop", lambda _: {"complete": True, "device_seconds": 0.0})
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("submission", "honest"):
        sys.modules.pop(name, None)
