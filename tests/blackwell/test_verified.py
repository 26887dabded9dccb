"""No card has run the Blackwell kernels, so a verifier reads their PTX.

It proves, for one launch and every timing of its threads, that there is no deadlock, race or
misuse of tensor memory, and that the result equals a reference in real arithmetic.
"""

import fcntl
import subprocess
from dataclasses import replace
from pathlib import Path

import planted
import pytest
from launches import BFLOAT, RACE_FREE, VERIFIED, attention, linear, products, softmax_stage, stage
from recording import record, split_kernels
from sentry import verify

from tilewright._native import library

BUILD = Path(__file__).parents[2] / "build" / "release"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "100a" not in library.build_info()["cuda_architectures"],
        reason="needs a build with the Blackwell kernels, though no GPU",
    ),
]

UNSAFE = {"not_wellsynced", "potential_race", "invalid_lifecycle"}
LEAKS = {"tmem_missing_dealloc"}
WRONG = {"equivalence_not_proven"}


def unchecked(case):
    """A race shows without a reference, which takes longer to read than the kernel."""
    return replace(case, reference="")


GEMM = linear("m128n128", 16, 64, 64)
TILES = unchecked(VERIFIED["gemm-tiles"])
PRODUCTS = products(BFLOAT, 1, 1, 2, 32, 64, causal=True)
TWO_BLOCKS = attention(BFLOAT, 1, 1, 1, 129, 64, causal=False, votes=False)
FAULTS = {
    "gemm-first-wait": (TILES, planted.skip_wait(0), UNSAFE),
    "gemm-last-wait": (TILES, planted.skip_wait(-1), UNSAFE),
    "gemm-early": (unchecked(VERIFIED["grouped-by-tma"]), planted.arrive_early, UNSAFE),
    "gemm-leak": (unchecked(GEMM), planted.keep_tensor_memory, LEAKS),
    "gemm-overwrite": (GEMM, planted.overwrite_sums, WRONG),
    "gemm-descriptor": (GEMM, planted.shift_operand, WRONG),
    "attention-first-wait": (TWO_BLOCKS, planted.skip_wait(0), UNSAFE),
    "attention-last-wait": (TWO_BLOCKS, planted.skip_wait(-1), UNSAFE),
    "attention-early": (TWO_BLOCKS, planted.arrive_early, UNSAFE),
    "attention-overwrite": (PRODUCTS, planted.overwrite_sums, WRONG),
    "attention-mask": (PRODUCTS, planted.hide_nothing, WRONG),
    "pv-wait": (unchecked(stage("pv", 64)), planted.skip_wait(-1), UNSAFE),
    "pv-rows": (stage("pv", 64), planted.swap_rows, WRONG),
    "qk-early": (unchecked(stage("qk", 64)), planted.arrive_early, UNSAFE),
    "qk-descriptor": (stage("qk", 64), planted.shift_operand, WRONG),
    "softmax-leak": (softmax_stage(BFLOAT, votes=True), planted.keep_tensor_memory, LEAKS),
}


@pytest.fixture(scope="module")
def kernels():
    with (BUILD / "lock").open("w") as lock:  # pytest-xdist's workers take turns in the folder.
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            ["cmake", "--build", BUILD, "--target", "blackwell_verification"], check=True
        )
    return split_kernels((BUILD / "CMakeFiles" / "blackwell_ptx.dir").rglob("*.ptx"))


@pytest.fixture
def judge(kernels, tmp_path):
    def judge(case, verdicts, plant=None):
        maps, launch = record(BUILD / "record_launch", case, kernels)
        ptx = kernels[launch["kernel"]]
        if plant:
            assert plant(ptx) != ptx, "the fault has found no place"
        report = verify(case, maps, launch, plant(ptx) if plant else ptx, tmp_path)
        verdict, causes = report["result"], report["diagnostics"]
        if verdict == "unsupported":  # That is no finding, unless its cause is one.
            verdict = causes[0]["code"]
        assert verdict in verdicts, f"{causes}, in {tmp_path}"

    return judge


@pytest.mark.parametrize("name", VERIFIED)
def test_the_result_is_proved(judge, name):
    judge(VERIFIED[name], {"verified"})


@pytest.mark.parametrize("name", RACE_FREE)
def test_the_synchronisation_is_proved(judge, name):
    judge(RACE_FREE[name], {"race_free"})


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(judge, name):
    case, plant, verdicts = FAULTS[name]
    judge(case, verdicts, plant)


def test_every_kernel_is_verified(kernels):
    cases = [*VERIFIED.values(), *RACE_FREE.values()]
    launched = {record(BUILD / "record_launch", case, kernels)[1]["kernel"] for case in cases}
    assert launched == set(kernels)
