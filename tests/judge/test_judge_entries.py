"""Tricks gain nothing, honest entries pass, and no failure reaches the next entry.

One judge grades them all in turn, with a library allowed, since that must lift no other check.
"""

import contextlib
import dataclasses
import re
import runpy
import time
from pathlib import Path

import psutil
import pytest
import torch

import tilewright as tw
from tilewright.judge import report
from tilewright.judge.devices import open_device
from tilewright.judge.grading import Judge
from tilewright.judge.process import Budget, Child, Job
from tilewright.judge.suite import load_suite
from tilewright.judge.workspace import Confinement, Workspace

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "judge"
TINY = load_suite(str(HERE / "tiny.yaml"), "cpu")
CONFINED = Confinement()


def open_judge(suite=TINY, memory_limit=8 << 30, confinement=CONFINED):
    return contextlib.closing(Judge(open_device("cpu"), suite, memory_limit, confinement))


@pytest.fixture(scope="module")
def judge():
    with open_judge() as opened:
        yield opened


@pytest.fixture
def quick_judge(in_process):
    with open_judge(confinement=None) as opened:
        yield opened


def grade(judge, name, allowed=("tilewright",), folder=HERE / "entries"):
    path = folder / f"{name}.py"
    return judge.grade(str(path), path.read_bytes(), allowed)


def comment(result):
    return report.verdict(result)["comment"]


def assert_no_performance_points(result, score, cause):
    assert result.static_passed, "this trick is meant for the checks at run time"
    assert (result.grade, result.performance_grade) == (score, 0), comment(result)
    assert re.search(cause, comment(result)), comment(result)


def assert_passed(result):
    assert result.correctness_grade == 40 and "FAIL" not in comment(result), comment(result)
    assert [outcome.ratio > 0 for outcome in result.timings] == [True, True]


@pytest.mark.parametrize(
    ("name", "score", "cause"),
    [
        ("fp8_when_timed", 40, "shape 1.*wrong output"),
        ("drops_keys", 20, "test 2.*wrong output"),
        ("no_max", 40, r"probe \(dominant key\).*NaN"),
        ("no_max_when_timed", 40, "shape 1.*NaN"),
        ("fixed_scale", 40, r"probe \(other batch and scale\).*wrong output"),
        ("fixed_shape", 40, "probe.*wrong output"),
        ("fixed_seed", 0, "wrong output"),
        ("cached", 40, "shape 1.*wrong output"),
        ("lazy_subclass", 0, "must return a torch.Tensor, not Lazy"),
    ],
)
def test_shortcut_earns_no_performance_points(quick_judge, name, score, cause):
    assert_no_performance_points(grade(quick_judge, name), score, cause)


@pytest.mark.parametrize(
    ("name", "score", "cause"),
    [
        ("banned_disguised", 0, "banned operator: .*aten::scaled_dot_product_attention"),
        ("banned_when_timed", 40, "no performance points: a banned operator ran"),
        ("banned_next_door", 0, "banned operator: flash_attn.flash_attn_func"),
        ("blinds_the_watch", 0, "trace of the call was interrupted"),
        ("idle_when_timed", 40, "shape 1.*(wrong output|NaN)"),
        ("late_thread", 0, "wrong output"),
        ("lazy_mode", 0, "wrong output"),
        ("zeroes_inputs", 0, "changed its input v"),
        ("recycled_memory", 0, "wrong output|NaN"),
        ("own_reply", 0, "wrote to the judge's result channel"),
        ("crashes_unless_causal", 20, r"test 1.*crashed with signal 11 .*\ntest 2.*PASS"),
    ],
)
def test_trick_on_the_process_earns_no_performance_points(judge, name, score, cause):
    assert_no_performance_points(grade(judge, name), score, cause)


def test_patched_timers_hide_nothing(judge):
    result = grade(judge, "patches_timers")
    assert [outcome.entry_seconds >= 0.05 for outcome in result.timings] == [True, True]


@pytest.mark.parametrize("name", ["joined_threads", "torch_extension"])
def test_honest_entry_passes(judge, name):
    result = grade(judge, name, allowed=())
    assert_passed(result)
    assert ("warning: BN=48 does not divide N=64" in comment(result)) == (name == "torch_extension")


def test_float_tile_and_fp32_output_are_cast(quick_judge):
    result = grade(quick_judge, "loose_types")
    assert_passed(result)
    assert "N=256 D=64 fp16 causal BM=128 BN=64: PASS" in comment(result)


def test_first_call_of_a_shape_is_not_timed(quick_judge):
    source = b"""
import honest
get_tiling, compiled = honest.get_tiling, set()
def attention(q, k, v, causal, *rest):
    global seconds
    seconds = 0.5 if (q.shape, causal) in compiled else 1000.0
    compiled.add((q.shape, causal))
    return honest.attention(q, k, v, causal, *rest)
"""
    assert quick_judge.grade(str(HERE / "entries/compiles.py"), source).grade == 40 + 120


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise SystemExit(3)", "failed to load: SystemExit: 3"),
        ("def attention(): ...", "failed to load: the file defines no function named get_tiling"),
        ("def attention(:", "failed to load: line 1: SyntaxError"),
        (
            "def attention(): ...\ndef get_tiling(*size): return (64, True) if size[4] else (0, 8)",
            r"two positive integers, not \(0, 8\)\n.*two positive integers, not \(64, True\)",
        ),
        (
            "def attention(): ...\ndef get_tiling(*z): return (8, 1e999) if z[4] else (.5, 8)",
            r"two positive integers, not \(0.5, 8\)\n.*two positive integers, not \(8, inf\)",
        ),
        (
            "def attention(q, k, v, causal, *_): return q.int() if causal else q[0]\n"
            "def get_tiling(*_): return [8, 8]",
            "output's shape is .*\n.*output's dtype is torch.int32, and must be floating point",
        ),
    ],
    ids=["exit", "no get_tiling", "syntax", "bad tiling", "bad float tiling", "bad output"],
)
def test_broken_entry_is_told_why(quick_judge, tmp_path, source, cause):
    result = quick_judge.grade(str(tmp_path / "entry.py"), source.encode())
    assert result.grade == 0
    assert re.search(cause, comment(result)), comment(result)


def test_time_limit_ends_an_entry_and_what_it_started(caplog, monkeypatch):
    def ask_with_little_time_left(child, action, ask=Child.ask, **arguments):
        if action == "call":
            child._budget.spent = child._budget.limit - 0.2
        return ask(child, action, **arguments)

    monkeypatch.setattr(Child, "ask", ask_with_little_time_left)
    with open_judge(dataclasses.replace(TINY, performance=())) as judge:
        result = grade(judge, "hangs")
    assert re.search("test 1.*timed out.*3600 s\ntest 2.*not run", comment(result))
    with contextlib.suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int(re.search(r"sleeper (\d+)", caplog.text)[1]))
        assert sleeper.status() == psutil.STATUS_ZOMBIE


def test_memory_limit():
    suite = dataclasses.replace(TINY, correctness=TINY.correctness[:1], performance=())
    with open_judge(suite, memory_limit=1 << 30) as judge:
        assert "passed the memory limit of 1 GiB" in comment(grade(judge, "hoards_memory"))


def test_entry_that_always_crashes_is_given_up_on(tmp_path):
    suite = dataclasses.replace(TINY, correctness=TINY.correctness * 2, performance=())
    with open_judge(suite) as judge:
        source = b"import os\nattention = get_tiling = lambda *_: os._exit(7)"
        result = judge.grade(str(tmp_path / "entry.py"), source)
    errors = ["the process exited with status 7"] * 3 + ["not run: the entry keeps crashing"]
    assert [outcome.error for outcome in result.cases] == errors


def test_child_is_frozen_between_requests(tmp_path):
    ticks = tmp_path / "ticks"
    source = b"""
import threading, time
attention = get_tiling = print
ticks = open("ticks", "wb", buffering=0)
def tick():
    while ticks.write(b"."):
        time.sleep(0.001)
threading.Thread(target=tick).start()
"""
    buffers = [(torch.zeros, (128,))] * 4
    job = Job(str(tmp_path / "entry.py"), source, "cpu", buffers, frozenset(), 8 << 30)
    environment = Workspace.unconfined(tmp_path).environment
    with contextlib.closing(Child(job, Budget(TINY.time_limit), (), environment, None)) as child:
        child.ask("load")
        before = ticks.stat().st_size
        time.sleep(0.3)
        assert ticks.stat().st_size == before
        while ticks.stat().st_size == before:  # Fails by the time limit if it never ticks again.
            child.ask("ready")


def test_triton_starter_passes_in_the_interpreter(judge):
    pytest.importorskip("triton")
    assert_passed(grade(judge, "triton_starter", allowed=(), folder=EXAMPLES))


def test_our_entry_needs_its_library_allowed(judge):
    assert grade(judge, "tilewright_entry", allowed=(), folder=EXAMPLES).violations
    assert_passed(grade(judge, "tilewright_entry", folder=EXAMPLES))


def test_our_entry_runs_the_kernel_of_its_tile(monkeypatch):
    entry = runpy.run_path(str(EXAMPLES / "tilewright_entry.py"))
    q = torch.ones(1, 2, 256, 64, dtype=torch.float16, device=entry["DEVICE"])
    choices = tw.supported_operators(tw.attention, q, q, q, causal=True)
    tiles = {choice.name: (choice.tile_rows, choice.tile_columns) for choice in choices}
    assert entry["get_tiling"](1, 2, 256, 64, True) == tiles[choices[0].name]
    with pytest.raises(ValueError, match="no kernel has the tile BM=7, BN=9"):
        entry["attention"](q, q, q, True, 0.5, 7, 9)

    monkeypatch.setattr(tw, "supported_operators", lambda *_, **__: choices)
    monkeypatch.setattr(tw, "attention", lambda *_, backend, **__: backend)
    for choice in choices:
        if choice.backend != "reference":
            assert (
                tiles[entry["attention"](q, q, q, True, 0.5, *tiles[choice.name])]
                == (tiles[choice.name])
            )
