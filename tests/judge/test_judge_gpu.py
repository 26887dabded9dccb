"""What only a GPU can show: device time on any stream, the reference against itself, and the
driver inside the sandbox. Entries are confined and the reference is not, so its cost would show.
"""

import contextlib
import dataclasses
from pathlib import Path

import pytest
import torch

from tilewright.judge import report
from tilewright.judge.devices import open_device
from tilewright.judge.grading import Judge
from tilewright.judge.suite import Case, load_suite
from tilewright.judge.workspace import Confinement

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

ENTRIES = Path(__file__).parent / "entries"
EXAMPLES = Path(__file__).parents[2] / "examples" / "judge"
CONTEST = dataclasses.replace(load_suite("contest", "cuda"), time_limit=3600)
TINY = load_suite(str(ENTRIES.parent / "tiny.yaml"), "cuda")


def grade(path, suite, *allowed):
    with contextlib.closing(Judge(open_device("cuda"), suite, 16 << 30, Confinement())) as judge:
        result = judge.grade(str(path), path.read_bytes(), allowed)
    print(report.verdict(result)["comment"])
    assert result.correctness_passed and not result.untimed, report.verdict(result)["comment"]
    assert [outcome.error for outcome in result.timings] == [None] * len(suite.performance)
    return result


def test_driver_starts_in_a_process_that_the_entry_starts(tmp_path):
    """As in `nvcc -arch=native`. Error 304 means that the sandbox refused the driver something."""
    source = b"""
import subprocess, sys
START = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
status = subprocess.check_output([sys.executable, "-c", START], text=True).strip()
raise RuntimeError(f"cuInit returned {status}")
"""
    suite = dataclasses.replace(TINY, performance=())
    with contextlib.closing(Judge(open_device("cuda"), suite, 16 << 30, Confinement())) as judge:
        result = judge.grade(str(tmp_path / "entry.py"), source)
    assert result.error == "failed to load: RuntimeError: cuInit returned 0"


def test_reference_against_itself_scores_100():
    assert grade(ENTRIES / "vendor.py", CONTEST, "torch").total == pytest.approx(100, abs=2)


def test_our_entry_scores_109_on_an_h100():
    if "H100" not in torch.cuda.get_device_name():
        pytest.skip("the bar is set for an H100")
    assert grade(EXAMPLES / "tilewright_entry.py", CONTEST, "tilewright").grade >= 109


def test_work_is_charged_on_every_stream():
    shapes = tuple(Case((32, heads, 4096, 128)) for heads in (8, 10, 12, 14))
    suite = dataclasses.replace(TINY, performance=shapes, calls=10)
    result = grade(ENTRIES / "streams.py", suite, "torch")
    joined, unjoined, many_launches, twice_the_work = (o.ratio for o in result.timings)
    assert 0.8 < joined < 1.05 and 0.8 < many_launches < 1.05  # Both also join their parts.
    assert unjoined == pytest.approx(1, abs=0.05)
    assert twice_the_work == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "path",
    [EXAMPLES / "triton_starter.py", ENTRIES / "torch_extension.py"],
    ids=["triton", "nvcc, then ninja"],
)
def test_triton_and_cuda_entries_are_timed(path):
    suite = dataclasses.replace(TINY, performance=(Case((1, 2, 512, 256), causal=True),))
    assert grade(path, suite).timings[0].ratio > 0
