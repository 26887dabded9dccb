"""`tilewright bench` loses nothing that its files held, and its JSON keeps its keys."""

import json
import os
import shutil
from pathlib import Path

import pytest
from full_disk import full_disk

from tilewright.bench import command
from tilewright.bench.ceilings import Ceilings
from tilewright.cli import main

DATA = Path(__file__).parent / "data"
RELEASED = DATA / "bench_0.1.0.json"  # From that release. Never write it anew.
RESULTS = Path("results.json")
SHAPES = ["--shape=name=small,m=16,n=128,k=256", "--shape=name=fp8,m=16,n=128,k=256,dtype=e4m3"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs in a folder that holds an earlier run's results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "measure_ceilings", lambda *_: Ceilings(1.0, "fp32", 100.0))
    shutil.copyfile(RELEASED, RESULTS)
    flags = ["gemm", "--cpu", "--window=1", "--rounds=1", f"--json={RESULTS}"]
    return lambda *words: main(["bench", *flags, *words])


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def keys_in(value, path=""):
    if isinstance(value, list):
        return set().union(*(keys_in(item, path) for item in value))
    if isinstance(value, dict):
        return {path}.union(*(keys_in(item, f"{path}.{key}") for key, item in value.items()))
    return {path}


def test_new_results_replace_released_ones_with_their_keys_and_mode(bench):
    RESULTS.chmod(0o600)
    assert bench(*SHAPES) == 0
    new, old = (json.loads(path.read_text()) for path in (RESULTS, RELEASED))
    assert new["ceilings"]["read_gbps"] == 100
    assert keys_in(new) >= keys_in(old) > {".rows.contenders.rounds", ".summary.worst_row"}
    assert [row["shape"] for row in new["rows"]] == [row["shape"] for row in old["rows"]]
    assert (list(files()), RESULTS.stat().st_mode & 0o777) == ([RESULTS.name], 0o600)


@pytest.mark.parametrize(
    "content",
    [
        (DATA.parents[1] / "tune" / "data" / "tuned_0.1.0.yaml").read_bytes(),
        b'[{"m": 1}]',
        b'{"suite": "small"}',
        b"\x89PNG\xff",
    ],
    ids=["tuning", "shapes", "other JSON", "binary"],
)
def test_another_kind_of_file_is_never_overwritten(bench, content, capsys):
    RESULTS.write_bytes(content)
    assert (bench(*SHAPES), files()) == (2, {RESULTS.name: content})
    assert "--json would overwrite" in capsys.readouterr().err


def test_a_run_with_no_runnable_shape_writes_nothing(bench):
    before = files()
    assert (bench("--shape=m=9000000,n=9000000,k=9000000"), files()) == (2, before)


def test_a_full_disk_keeps_the_old_results_and_the_new_are_shown(bench, capsys):
    before = files()
    with full_disk(200):
        status = bench(*SHAPES)
    assert (status, files()) == (2, before)
    out, err = capsys.readouterr()
    assert "fp8" in out and str(RESULTS) in err


def test_a_full_disk_keeps_the_old_chart(bench, capsys):
    assert bench(*SHAPES, "--plot=chart.svg") == 0
    before = files()["chart.svg"]
    with full_disk(8000):
        status = bench(*SHAPES, "--plot=chart.svg")
    assert (status, files()["chart.svg"], len(files())) == (2, before, 2)


def test_one_file_cannot_be_both_results_and_chart(bench):
    before = files()
    assert (bench(*SHAPES, "--json=a.svg", "--plot=a.svg"), files()) == (2, before)


def test_ctrl_c_keeps_the_old_results_and_the_finished_rows(bench, monkeypatch, capsys):
    def stop_at_the_second(suite, shape, *rest, run=command.run_shape):
        if shape.name == "fp8":
            raise KeyboardInterrupt
        return run(suite, shape, *rest)

    monkeypatch.setattr(command, "run_shape", stop_at_the_second)
    assert (bench(*SHAPES), RESULTS.read_bytes()) == (130, RELEASED.read_bytes())
    (row,) = json.loads(files()["results.partial.json"])["rows"]
    assert row["contenders"][0]["microseconds"] > 0
    assert "results.partial.json" in capsys.readouterr().err


def test_a_pipe_gets_one_document(bench):
    reader, writer = os.pipe()
    assert bench(*SHAPES, f"--json=/dev/fd/{writer}") == 0
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert len(json.load(pipe)["rows"]) == 2
