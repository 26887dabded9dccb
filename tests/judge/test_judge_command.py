"""`tilewright judge` as an instructor's scripts see it: one line, three files and a status."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import landlockpy
import pytest

from tilewright import cli
from tilewright.judge.grading import Judge

HERE = Path(__file__).parent
TINY = ("--suite", HERE / "tiny.yaml")
QUICK = (*TINY, "--skip-perf", "--unconfined")
EARNED = {"score.txt": "100\n", "all.json": "{}", "judge.log": "earlier"}


@pytest.fixture
def folder(tmp_path):
    for name in ("honest.py", "own_verdict.py", "vendor.py"):
        shutil.copy(HERE / "entries" / name, tmp_path)
    for name, text in EARNED.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def judge(folder, monkeypatch, capfd):
    """Runs the command in this process, in `folder`."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(logging.getLogger("tilewright.judge"), "propagate", True)  # To restore it.

    def run(*arguments):
        status = cli.main(["judge", "--device", "cpu", *map(str, arguments)])
        stdout, stderr = capfd.readouterr()
        process = SimpleNamespace(returncode=status, stdout=stdout, stderr=stderr)
        return process, [json.loads(line) for line in stdout.splitlines()]

    return run


def layout(value):
    """The keys and types of some JSON, with a list's first item standing for all."""
    if isinstance(value, dict):
        return {key: layout(item) for key, item in value.items()}
    if isinstance(value, list):
        return [layout(item) for item in value[:1] if isinstance(item, dict)]
    return type(value)


@pytest.mark.slow
def test_full_grading_writes_the_released_keys(folder):
    command = [sys.executable, "-m", "tilewright", "judge", "vendor.py", "--device", "cpu"]
    command += ["--suite", "small", "--time-limit", "3600", "--allow", "torch"]
    command += ["--output-json", "out/all.json"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    line, details = json.loads(process.stdout), json.loads((folder / "out/all.json").read_text())
    assert list(line) == ["verdict", "score", "comment"]
    assert line["verdict"] == f"correctness 40 + performance {details['perf_grade']:g}"
    assert len(line["comment"].splitlines()) == 8 + 2
    assert line["score"] == details["grade"] == int((folder / "score.txt").read_text())
    assert layout(details) == layout(json.loads((HERE / "released.json").read_text()))
    for shape in details["perf_details"]:
        assert shape["ratio"] == pytest.approx(shape["ref_time_us"] / shape["student_time_us"])
    last_line = (folder / "judge.log").read_text().splitlines()[-1]
    assert "█" in last_line and f"] {line['score']}  " in last_line


@pytest.mark.slow
def test_leaderboard_after_an_entry_that_forges_its_verdict(folder, judge):
    (folder / "[bold]typo.py").write_text("def attention(:")
    shutil.copy(folder / "honest.py", folder / "plain.py")
    names = ["own_verdict.py", "[bold]typo.py", "plain.py"]
    process, lines = judge(*names, *TINY, "--skip-perf", "--output-json", "all.json")
    assert process.returncode == 0
    assert [(line["submission"], line["score"]) for line in lines] == [
        *zip(names, (0, 0, 40), strict=True)
    ]
    assert "exited with status 0" in lines[0]["comment"]
    assert lines[2]["verdict"] == "correctness 40 + performance 0"
    assert process.stderr.index("plain.py") < process.stderr.index("[bold]typo.py")
    assert "999" not in process.stdout + process.stderr
    assert "    | Summary of my own" in (folder / "judge.log").read_text()
    assert (folder / "score.txt").read_text().startswith("40\tplain.py\n0\t")
    assert [entry["rank"] for entry in json.loads((folder / "all.json").read_text())] == [1, 2, 2]


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("vendor.py", 0, "static check, line 13: torch.nn"),
        ("absent.py", 1, "submission not found: absent.py"),
    ],
)
def test_grade_of_0_replaces_the_last_score(folder, judge, name, status, cause):
    process, [line] = judge(name, *TINY)
    assert (process.returncode, line["verdict"]) == (status, "correctness 0 + performance 0")
    assert line["score"] == 0 and cause in line["comment"]
    assert (folder / "score.txt").read_text() == "0\n"


def assert_crashed_and_changed_nothing(folder, run, cause):
    process, [line] = run
    assert (process.returncode, line["verdict"], line["score"]) == (1, "judge crashed", 0)
    assert cause in line["comment"] and process.stderr.count(cause) == 1
    assert {name: (folder / name).read_text() for name in EARNED} == EARNED


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["honest.py", "--suite", "smal"], "suite smal"),
        (["honest.py", "--device", "cuda:99"], "--device cuda:99"),
        (["honest.py", "--log-file", "."], "IsADirectoryError"),
        (["honest.py", "--score-file", "."], "IsADirectoryError"),
        (["clas/*.py"], "no file matches clas/*.py"),
    ],
)
def test_mistyped_command_loses_nothing(folder, judge, arguments, cause):
    run = judge(*arguments, "--output-json", "all.json")
    assert_crashed_and_changed_nothing(folder, run, cause)


@pytest.mark.parametrize("abi", [None, 2])
def test_kernel_that_cannot_confine_needs_the_flag(folder, judge, in_process, monkeypatch, abi):
    def abi_version():
        if abi is None:
            raise landlockpy.UnsupportedError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return abi

    monkeypatch.setattr(landlockpy, "abi_version", abi_version)
    assert_crashed_and_changed_nothing(folder, judge("honest.py", *TINY), "pass --unconfined")
    assert judge("honest.py", *QUICK)[1][0]["score"] == 40


def fail_on(monkeypatch, name, error):
    """Raises when that file is graded. Returns a list that gets the score file as it then is."""
    seen = []

    def grade(judge, path, *rest, grade=Judge.grade):
        if path == name:
            seen.append(Path("score.txt").read_text())
            raise error
        return grade(judge, path, *rest)

    monkeypatch.setattr(Judge, "grade", grade)
    return seen


def test_ctrl_c_keeps_the_finished_scores(folder, judge, in_process, monkeypatch):
    scores_at_the_time = fail_on(monkeypatch, "vendor.py", KeyboardInterrupt)
    names = ("honest.py", "vendor.py", "own_verdict.py")
    process, lines = judge(*names, *QUICK, "--output-json", "all.json")
    assert process.returncode == 130
    assert [line["score"] for line in lines] == [40, None, None]
    assert lines[1]["verdict"] == "unfinished"
    scores = "40\thonest.py\nunfinished\tvendor.py\nunfinished\town_verdict.py\n"
    assert scores_at_the_time == [scores] == [(folder / "score.txt").read_text()]
    details = json.loads((folder / "all.json").read_text())
    assert [(item["grade"], item["rank"]) for item in details] == [(40, 1), *[(None, None)] * 2]
    assert details[1]["remarks"] == ["unfinished: interrupted"]


def test_ctrl_c_before_any_grade_keeps_the_last_run(folder, judge, monkeypatch):
    fail_on(monkeypatch, "honest.py", KeyboardInterrupt)
    assert judge("honest.py", *QUICK, "--output-json", "all.json")[0].returncode == 130
    assert [(folder / name).read_text() for name in ("score.txt", "all.json")] == ["100\n", "{}"]


def test_fault_of_the_judge_is_no_score_of_0(folder, judge, in_process, monkeypatch):
    fail_on(monkeypatch, "vendor.py", MemoryError("out of memory"))
    process, lines = judge("vendor.py", "honest.py", *QUICK)
    assert (process.returncode, lines[0]["verdict"]) == (1, "judge crashed")
    assert (folder / "score.txt").read_text() == "40\thonest.py\nunfinished\tvendor.py\n"


def test_full_disk_leaves_the_grade_on_standard_output(folder, judge, in_process):
    process, [line] = judge("honest.py", *QUICK, "--output-json", "/dev/full")
    assert (process.returncode, line["score"]) == (1, 40)
    assert os.strerror(errno.ENOSPC) in process.stderr


def test_output_never_replaces_a_submission(folder, judge):
    source = (folder / "honest.py").read_text()
    process, [line] = judge("honest.py", "--log-file", "./honest.py")
    assert process.returncode == 1 and "would overwrite a submission" in line["comment"]
    assert (folder / "honest.py").read_text() == source


def test_output_never_replaces_a_suite_of_any_name(folder, judge):
    suite = Path(shutil.copy(HERE / "tiny.yaml", folder / "SUITE.YML"))
    process, [line] = judge("honest.py", "--suite", suite.name, "--output-json", suite)
    assert process.returncode == 1 and "would overwrite the suite" in line["comment"]
    assert suite.read_text() == (HERE / "tiny.yaml").read_text()
