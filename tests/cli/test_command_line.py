"""The parts of the `tilewright` command that every subcommand shares, and `info`."""

import subprocess
import sys

import pytest

import tilewright
from tilewright import cli
from tilewright._native import library
from tilewright.cli import info


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], *([c, "--help"] for c in cli.COMMANDS)]
)
def test_help_does_not_wait_for_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tilewright" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("words", [[], ["nonsense"], ["info", "--nonsense"]])
def test_a_wrong_command_is_a_usage_error(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words)
    assert "error:" in capsys.readouterr().err


@pytest.mark.parametrize("error", [ValueError, FileNotFoundError])
def test_a_users_error_is_one_line(error, monkeypatch, capsys):
    def fail(args):
        raise error("the cause")

    monkeypatch.setattr(info, "run", fail)
    assert cli.main(["info"]) == 2
    assert capsys.readouterr().err == "tilewright info: error: the cause\n"


def test_info_shows_the_build_and_the_cpu(capsys):
    assert cli.main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["tilewright"].startswith(tilewright.__version__)
    assert rows["cpu"].endswith("back ends: cpu, reference")


@pytest.mark.parametrize(
    ("sm", "code", "needs_ptx", "said"),
    [
        (103, 100, False, "; machine code for sm 100; back ends: portable"),
        (110, 0, True, "the driver compiles PTX at run time (to avoid that, install again with"),
        (120, 0, False, "no code for it: install again with TILEWRIGHT_CUDA_ARCHITECTURES=120"),
        (75, 0, False, "no code for it: it is too old"),
    ],
)
def test_info_says_which_code_a_card_runs(sm, code, needs_ptx, said, monkeypatch, capsys):
    card = {"device": "cuda:0", "sm": sm, "machine_code": code, "needs_ptx": needs_ptx}
    cpu, build = library.devices()[0], library.build_info() | {"never_run": ("blackwell.a",)}
    monkeypatch.setattr(library, "devices", lambda: [cpu, cpu | card | {"backends": ["portable"]}])
    monkeypatch.setattr(library, "build_info", lambda: build)
    assert cli.main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert said in rows["cuda:0"]
    assert rows["Blackwell"].startswith("verified, never run")


@pytest.mark.parametrize("command", ["bench", "stress"])
def test_the_cpu_does_not_stand_in_for_a_card_that_has_no_code(command, monkeypatch, capsys):
    card = {"sm": 120, "backends": ()}
    monkeypatch.setattr("tilewright._measuring.device.visible_gpus", lambda: [card])
    assert cli.main([command]) == 2
    assert "no code for sm_120" in capsys.readouterr().err
