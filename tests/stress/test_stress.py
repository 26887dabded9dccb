"""`tilewright stress` passes on the library, and each of its checks fails on a broken one."""

import itertools
import re
import threading

import pytest
import torch

import tilewright as tw
from tilewright.cli import main
from tilewright.stress import CHECKS, bare, limits, watchdog
from tilewright.stress.session import Session
from tilewright.testing.memory import bits
from tilewright.testing.trials import Trial


@pytest.fixture
def stress(capsys, monkeypatch):
    """On the CPU and briefly. Every timing is the same, as tests share the machine."""
    monkeypatch.setattr(limits, "_CPU_SHRINKS_BY", 500)
    monkeypatch.setattr(limits, "make_timer", lambda *_: lambda _: 1.0)

    def run(*words):
        status = main(["stress", "--cpu", "--repeats=2", *words])
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def sabotage(monkeypatch):
    """Passes the first result of every call to a function that may change it."""

    def install(damage):
        right = Trial.run

        def run(self, backend, outputs):
            results = right(self, backend, outputs)
            damage(results[0], outputs)
            return results

        monkeypatch.setattr(Trial, "run", run)

    return install


def spoil_the_last_value(result, _):
    if result.numel():
        result[(-1,) * result.dim()] = 200


def test_every_check_passes(stress):
    status, text = stress("--cases=13")
    assert status == 0, text
    assert re.findall(r"^(\w+): .*: passed", text, re.MULTILINE) == list(CHECKS)
    assert "13 cases in" in text


def test_every_kind_of_case_notices_one_wrong_value_and_says_how_to_repeat_it(stress, sabotage):
    sabotage(spoil_the_last_value)
    status, text = stress("--only=cases", "--cases=9", "--seed=5")
    assert status == 1
    failed = dict(re.findall(r"--only cases --seed 5 --case (\d+): (.*)", text))
    assert list(failed) == list("012345678")
    assert failed["7"] in stress("--seed=5", "--case=7")[1]
    assert failed["7"] not in stress("--seed=6", "--case=7")[1]


@pytest.mark.parametrize("check", ["repeats", "threads"])
def test_bits_that_change_are_noticed(stress, sabotage, check):
    calls = itertools.count()

    def drift(result, _):
        if result.dtype == torch.float32:  # Too little for the accuracy rule to notice.
            result.view(torch.int32)[(0,) * result.dim()] += next(calls) % 64

    sabotage(drift)
    status, text = stress(f"--only={check}")
    assert status == 1
    assert "repeats differ from the first run" in text


def test_a_stray_write_is_noticed(stress, sabotage):
    def stray(result, outputs):
        if outputs:
            result.as_strided((1,), (1,), result.storage_offset() - 1).fill_(0)

    sabotage(stray)
    for check in ("cases", "indices"):
        status, text = stress(f"--only={check}", "--cases=5")
        assert status == 1
        assert "wrote outside of" in text


def test_bare_cases_run_and_some_are_corrupt(device, capsys):
    status = main(["stress", "--only=bare", "--cases=26", *["--cpu"] * (device.type == "cpu")])
    text = capsys.readouterr().out
    assert status == 0, text
    assert re.search(r"26 cases, [1-9]\d* of them with corrupt", text)


@pytest.mark.parametrize("number", range(26))
def test_a_bare_case_has_the_same_tensors_and_ends_with_them(monkeypatch, number):
    session = Session(torch.device("cpu"), 0, range(0), 0)
    copies = bare.draw(session, number)[0].tensors()
    monkeypatch.setattr(bare, "_without_guards", lambda problem, _: problem)
    ends = {}
    for copy, original in zip(copies, bare.draw(session, number)[0].tensors(), strict=True):
        assert torch.equal(bits(copy), bits(original))
        assert (copy.stride(), copy.data_ptr() % 16) == (
            original.stride(),
            original.data_ptr() % 16,
        )
        memory = copy.untyped_storage()
        end = copy[(-1,) * copy.dim()].data_ptr() + copy.element_size()
        ends.setdefault(memory.data_ptr() + memory.nbytes(), []).append(end)
    assert all(max(found) == wanted for wanted, found in ends.items())


def test_time_or_workspace_that_grows_too_fast_is_noticed(stress, monkeypatch):
    monkeypatch.setattr(limits, "_jobs", lambda device, jobs=limits._jobs: jobs(device)[:1])
    sizes = iter([1 << 20, 1 << 30] * 2)
    monkeypatch.setattr(tw, "workspace_size", lambda *_, **__: next(sizes))
    assert "the workspace grows faster" in stress("--only=sizes")[1]
    timers = iter([lambda _: 1.0, lambda _: 100.0])
    monkeypatch.setattr(limits, "make_timer", lambda *_: next(timers))
    assert "takes 100 times as long" in stress("--only=sizes")[1]


def test_another_error_does_not_pass_for_a_lack_of_memory(stress, monkeypatch):
    def fail(*_):
        raise RuntimeError("invalid configuration")

    monkeypatch.setattr(tw, "gemm", fail)
    status, text = stress("--only=memory")
    assert status == 1
    assert "gemm's output\n  RuntimeError: invalid configuration" in text


@pytest.mark.parametrize("words", ["--only=case", "--cases=0", "--seed=x", "--case=1 --cases=2"])
def test_bad_flags_are_named(stress, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        stress(*words.split())
    assert f"argument {words.split()[-1].partition('=')[0]}" in capsys.readouterr().err


def test_the_watchdog_gives_up_on_a_call_that_never_returns():
    gave_up = threading.Event()
    with watchdog.watchdog(0.05, gave_up.set):
        assert gave_up.wait()


def test_the_watchdog_waits_for_as_long_as_the_program_moves(monkeypatch):
    moves, gave_up, left = iter(range(500)), threading.Event(), []
    monkeypatch.setattr(watchdog, "_positions", lambda: next(moves, "stuck"))
    with watchdog.watchdog(0.001, lambda: (left.extend(moves), gave_up.set())):
        gave_up.wait()
    assert left == []
