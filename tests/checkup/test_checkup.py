"""The commands get past an operator that has never run and that hangs, crashes or is wrong."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tuning import QUICK, entries_in, size_line

from tilewright import checkup, cli
from tilewright._native import library

MOCK, GEMM = "cpu.baseline", "cpu.baseline.96x384x512"
LIMIT = "8"  # Only steps that hang, and a few of a millisecond, come under it.

pytestmark = pytest.mark.skipif(
    library.build_info()["cpu_instruction_set"] == "baseline", reason="needs a second operator"
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with(faults, *words, start="fork"):
    """The command's status and output, with the faults of site/sitecustomize.py.

    Workers are really spawned in the test of the report, and in tests/tune.
    """
    folders = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH", "")]
    mock = {"PYTHONPATH": os.pathsep.join(folders), "MOCK_FAULT": faults, "MOCK_START": start}
    done = subprocess.run(
        [sys.executable, "-m", "tilewright", *words],
        env=os.environ | mock | {"OMP_NUM_THREADS": "1"},  # OpenMP's threads do not survive a fork.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout


def report():
    return json.loads(Path("tilewright-checkup.json").read_text())


@pytest.mark.slow
def test_the_report_names_each_failure_and_holds_all_that_came_after():
    faults = "selftest=crash paged_attention=crash attention=wrong gemm=raise"
    assert run_with(faults, "checkup", "--cpu", "--quick", start="spawn")[0] == 1
    found = report()
    assert found["build"]["version"] == library.build_info()["version"]
    assert found["devices"][0]["never_run"] == [MOCK, GEMM]
    assert found["driver"]
    parts = found["parts"]
    assert [part["result"] for part in parts.values()] == ["failed"] * 4
    text = {name: "\n".join(part["output"]) for name, part in parts.items()}
    assert f"FAILED: {MOCK} crashed: Killed" in text["selftest"]
    assert "PASSED" in text["selftest"]
    assert f"FAILED {MOCK} with --only cases --seed 0 --case " in text["stress"]
    assert "cases: 12 cases in" in text["stress"]
    assert f"Left out after a hang or a crash: {MOCK}" in text["stress"]
    assert f"{MOCK} is WRONG" in text["bench attention"]
    assert f"{GEMM} FAILED: invalid configuration" in text["bench gemm"]
    assert parts["bench gemm"]["figures"]["rows"][0]["contenders"][0]["microseconds"]


def test_a_part_that_hangs_is_killed_and_the_next_one_runs(monkeypatch):
    endless = ["stress", "--cpu", "--cases", "100000000"]
    monkeypatch.setattr(checkup, "_parts", lambda *_: {"first": endless, "next": ["--version"]})
    assert cli.main(["checkup", "--cpu", "--part-limit", "3"]) == 1
    results = [part["result"] for part in report()["parts"].values()]
    assert results == ["hung: killed after 3 s", "passed"]


def test_a_report_replaces_only_another_report(monkeypatch, capsys):
    monkeypatch.setattr(checkup, "_parts", lambda *_: {"only": ["--version"]})
    assert [cli.main(["checkup", "--cpu"]) for _ in range(2)] == [0, 0]
    assert [path.name for path in Path().iterdir()] == ["tilewright-checkup.json"]
    Path("notes.json").write_text("{}")
    assert cli.main(["checkup", "--json", "notes.json"]) == 2
    assert "not a checkup's report" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_times_it_beside_the_plain_call_until_it_hangs():
    shapes = ["--shape", "m=8,n=8,k=8,name=first", "--shape", "m=9,n=8,k=8,name=second"]
    words = ["--cpu", "--window", "1", "--rounds", "1", "--time-limit", LIMIT, "--json", "b.json"]
    status, text = run_with("gemm=hang", "bench", "gemm", *shapes, *words)
    assert status == 1
    assert f"FAILED: {GEMM} hung: no result after {LIMIT} s, in first" in text
    for row in json.loads(Path("b.json").read_text())["rows"]:
        plain, mock = row["contenders"][:2]
        assert plain["microseconds"]
        assert (mock["operator"], mock["microseconds"]) == (GEMM, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "finding"),
    [
        ("gemm=hang", f"FAILED: {GEMM} hung: no result after {LIMIT} s"),
        ("gemm=raise", f"FAILED: {GEMM} raised: invalid configuration"),
        ("search=crash", f"FAILED: {GEMM} crashed: Killed"),
        ("epilogue=wrong", f"WRONG: {GEMM}: with gemm "),
    ],
)
def test_the_tuner_reports_it_and_tunes_every_size_without_it(faults, finding):
    Path("sizes.yaml").write_text(size_line(8) + size_line(9))
    files = ["--gemm_size_file", "sizes.yaml", "--o", "tuned.yaml"]
    limit = ["--time_limit", LIMIT] * ("hang" in faults)
    status, text = run_with(faults, "tune", "--cpu", *files, *QUICK, *limit)
    assert status == 1
    assert text.count(finding) == (2 if "wrong" in faults else 1), text
    winners = [entry.winner.operator for entry in entries_in(Path("tuned.yaml"))]
    assert len(winners) == 2
    assert GEMM not in winners


@pytest.mark.slow
def test_the_tuner_races_it_once_it_is_right():
    words = ["-m", "8", "-n", "8", "-k", "8", "--o", "tuned.yaml", "--exhaustive", "--verbose"]
    status, text = run_with("", "tune", "--cpu", *words, *QUICK)
    assert status == 0, text
    assert any(line.split()[0] == GEMM and "measured" in line for line in text.splitlines())
