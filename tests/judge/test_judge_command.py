"""`tilewright judge` as an instructor's scripts see it: one line, three files and a status."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TINY = ("--suite", HERE / "tiny.yaml")
CONTEST_KEYS = {
    *("submission_file", "timestamp", "static_analysis_passed", "static_violations"),
    *("correctness_passed", "tests_passed", "tests_total", "correctness_details"),
    *("correctness_grade", "perf_details", "perf_grade", "grade"),
}


@pytest.fixture
def folder(tmp_path):
    for name in ("honest.py", "own_verdict.py", "vendor.py"):
        shutil.copy(HERE / "entries" / name, tmp_path)
    (tmp_path / "score.txt").write_text("100\n")
    return tmp_path


def judge(folder, *arguments):
    command = [sys.executable, "-m", "tilewright", "judge", "--device", "cpu", *arguments]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return process, [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.slow
def test_full_grading(folder):
    flags = ("--suite", "small", "--allow", "torch", "--output-json", "out/all.json")
    process, [line] = judge(folder, "vendor.py", *flags)
    details = json.loads((folder / "out/all.json").read_text())
    assert (process.returncode, process.stderr) == (0, "")
    assert list(line) == ["verdict", "score", "comment"]
    assert line["verdict"] == f"correctness 40 + performance {details['perf_grade']:g}"
    assert len(line["comment"].splitlines()) == 8 + 2
    assert line["score"] == details["grade"] == int((folder / "score.txt").read_text()) > 40
    assert details.keys() >= CONTEST_KEYS
    assert list(details["correctness_details"][0]) == ["test", "config", "result"]
    for shape in details["perf_details"]:
        assert list(shape) == ["config", "BM", "BN", "ref_time_us", "student_time_us", "ratio"]
        assert shape["ratio"] == pytest.approx(shape["ref_time_us"] / shape["student_time_us"])
    last_line = (folder / "judge.log").read_text().splitlines()[-1]
    assert "█" in last_line and last_line.endswith(f"] {line['score']}")


@pytest.mark.slow
def test_leaderboard_after_an_entry_that_forges_its_verdict(folder):
    (folder / "[bold]typo.py").write_text("def attention(:")
    names = ["own_verdict.py", "[bold]typo.py", "honest.py"]
    process, lines = judge(folder, *names, *TINY, "--skip-perf", "--output-json", "all.json")
    assert process.returncode == 0
    assert [(line["submission"], line["score"]) for line in lines] == [
        *zip(names, (0, 0, 40), strict=True)
    ]
    assert "exited with status 0" in lines[0]["comment"]
    assert lines[2]["verdict"] == "correctness 40 + performance 0"
    assert process.stderr.index("honest.py") < process.stderr.index("[bold]typo.py")
    assert "999" not in process.stdout + process.stderr
    assert "    | Summary of my own" in (folder / "judge.log").read_text()
    assert (folder / "score.txt").read_text().startswith("40\thonest.py\n0\t")
    assert [entry["rank"] for entry in json.loads((folder / "all.json").read_text())] == [1, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "status", "verdict", "cause"),
    [
        (["vendor.py"], 0, "correctness 0 + performance 0", "static check, line 13: torch.nn"),
        (["absent.py"], 1, "correctness 0 + performance 0", "submission not found: absent.py"),
        (["honest.py", "--suite", "absent.yaml"], 1, "judge crashed", "suite absent.yaml"),
        (["honest.py", "--device", "cuda:99"], 1, "judge crashed", "--device cuda:99"),
        (["honest.py", "--log-file", "."], 1, "judge crashed", "IsADirectoryError"),
    ],
)
def test_no_grade_leaves_no_stale_score(folder, arguments, status, verdict, cause):
    process, [line] = judge(folder, *arguments)
    assert (process.returncode, line["verdict"], line["score"]) == (status, verdict, 0)
    assert cause in line["comment"]
    assert "Traceback" not in process.stderr
    assert (folder / "score.txt").read_text() == "0\n"


def test_output_never_replaces_a_submission(folder):
    source = (folder / "honest.py").read_text()
    process, [line] = judge(folder, "honest.py", "--log-file", "./honest.py")
    assert process.returncode == 1 and "would overwrite a submission" in line["comment"]
    assert (folder / "honest.py").read_text() == source


def test_output_never_replaces_a_suite_of_any_name(folder):
    suite = Path(shutil.copy(HERE / "tiny.yaml", folder / "SUITE.YML"))
    process, [line] = judge(folder, "honest.py", "--suite", suite.name, "--output-json", suite)
    assert process.returncode == 1 and "would overwrite the suite" in line["comment"]
    assert suite.read_text() == (HERE / "tiny.yaml").read_text()
