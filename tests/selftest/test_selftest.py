"""`tilewright selftest`: its forms pass, and its verdict and exit status follow its results."""

import math
import re

import pytest
import torch

from tilewright import _native, cli

HEAD_DIMS = (64, 128, 256, 512)


def selftest(capsys, *words):
    status = cli.main(["selftest", *words])
    captured = capsys.readouterr()
    return status, (captured.out + captured.err).splitlines()


def test_every_form_of_a_device_passes(device, capsys):
    status, lines = selftest(capsys, "--device", device.type, "--verbose")
    assert (status, lines[-1]) == (0, "PASSED"), "\n".join(lines)
    forms = {line.split()[0] for line in lines if " on " in line}
    if device.type == "cpu":
        assert "cpu.baseline" in forms
    else:
        assert "portable" in forms
        assert "hopper" in forms or torch.cuda.get_device_capability() != (9, 0)


def test_a_form_has_every_stage_and_every_case_of_pv(capsys):
    _, lines = selftest(capsys, "--form", "cpu.baseline", "--verbose")
    assert [line.split()[0] for line in lines if "worst" in line] == ["QK", "softmax", "PV"]
    cases = re.findall(r"bfloat16, (\w+) P, head dim (\d+) .* limit 1e-02", "\n".join(lines))
    assert cases == [(kind, str(dim)) for kind in ("uniform", "random") for dim in HEAD_DIMS]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "cuda:99"], "there is no device 'cuda:99' here, only cpu"),
        (["--device", ""], "there is no device ''"),
        (["--form", "cp"], "no form 'cp' can run here"),
        (["--device", "cpu", "--form", "hopper"], "no form 'hopper' can run here; those that can"),
    ],
)
def test_asking_for_what_cannot_run_never_passes(words, message, capsys):
    status, (line,) = selftest(capsys, *words)
    assert status == 2
    assert message in line


class Machine:
    """Stands in for the library. Each device has one form, whose errors or exception is given."""

    def __init__(self, *outcomes):
        self.outcomes = dict(enumerate(outcomes, start=-1))

    def devices(self):
        names = (f"cuda:{i}" if i >= 0 else "cpu" for i in self.outcomes)
        return [{"device": name, "name": "X", "never_run": ()} for name in names]

    def selftest_forms(self, gpu):
        return [f"form{gpu}"]

    def selftest(self, gpu, form):
        if isinstance(self.outcomes[gpu], Exception):
            raise self.outcomes[gpu]
        return [
            {"stage": "PV", "inputs": f"case {i}", "error": e, "limit": 0.01, "passed": e <= 0.01}
            for i, e in enumerate(self.outcomes[gpu])
        ]


@pytest.mark.parametrize(("error", "shown"), [(0.02, "2.0e-02"), (math.nan, "nan")])
def test_one_failed_case_is_shown_and_fails_the_run(error, shown, monkeypatch, capsys):
    monkeypatch.setattr(_native, "library", Machine([1e-3, error, 1e-3], [0.0]))
    status, lines = selftest(capsys)
    assert (status, lines[-1]) == (1, "FAILED")
    assert lines[1].split()[-2:] == [shown, "FAILED"]
    assert [line.split()[:3] for line in lines if "limit" in line] == [["case", "1", shown]]


def test_a_cuda_error_fails_the_run_and_later_devices_are_still_tested(monkeypatch, capsys):
    monkeypatch.setattr(_native, "library", Machine([0.0], RuntimeError("lost"), [0.0]))
    status, lines = selftest(capsys)
    assert status == 1
    assert lines[3:5] == ["  FAILED: lost", "form1 on X (cuda:1)"]


def test_a_device_can_be_chosen_by_its_index(monkeypatch, capsys):
    monkeypatch.setattr(_native, "library", Machine([1.0], [1.0], [0.0]))
    assert selftest(capsys, "--device", "cuda:1")[0] == 0


def test_a_pass_without_a_gpu_says_so(monkeypatch, capsys):
    monkeypatch.setattr(_native, "library", Machine([0.0]))
    assert selftest(capsys)[1][-2].startswith("No GPU was tested")
