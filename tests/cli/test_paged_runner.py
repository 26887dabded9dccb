"""`tilewright paged`: every flag has an effect on the call, and a bad one is named."""

import re
from types import SimpleNamespace

import pytest
import torch

from tilewright.cli import main
from tilewright.testing import Problem

pytestmark = pytest.mark.paged

QUICK = ["-h=2", "-d=16", "-nb=64", "-warmup=0", "-repeat=1"]


@pytest.fixture
def runner(device, capsys, monkeypatch):
    """Runs the command, and gives its status, its text and the calls that it made."""
    monkeypatch.setattr("tilewright._measuring.device.default_device", lambda: device)
    calls, real = [], Problem.run

    def spy(problem, **options):
        calls.append(problem.with_options(**options))
        return real(problem, **options)

    monkeypatch.setattr(Problem, "run", spy)

    def run(*flags):
        calls.clear()
        try:
            status = main(["paged", *flags])
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr())
        return SimpleNamespace(
            status=status, text=text, calls=len(calls), call=(calls or [None])[0]
        )

    return run


def lengths(result):
    return [(request.q_len, request.kv_len) for request in result.call.requests()]


def test_defaults(runner):
    result = runner()
    assert result.status == 0, result.text
    assert re.search(r"us, .* TFLOP/s, .* GB/s.*\nresult +verified", result.text)
    assert lengths(result) == [(1, 1328), (5, 18), (129, 463)]
    assert (result.call.k.shape, result.call.k.dtype) == ((1024, 128, 8, 128), torch.float16)
    assert result.call.options["causal"] is True
    assert result.call.q.float().std().item() == pytest.approx(3, rel=0.02)
    pages = [page for page in result.call.indices[2].flatten().tolist() if page >= 0]
    assert len(set(pages)) == len(pages) == 16


def test_every_flag_reaches_the_call(runner):
    flags = "-prec=fp8 -b=2 -h=6 -h_k=2 -d=32 -nb=300 -bs=7 -scale_s=0.05 -scale=0.5 -scale_k=0.25"
    flags += " -scale_v=2 -scale_out=4 -iperm=1 -operm=1 -causal=0 -repeat=1"
    result = runner(*flags.split())
    assert result.status == 0, result.text
    call, out = result.call, result.call.options["out"]
    assert (call.q.shape, call.q.dtype) == ((6, 6, 32), torch.bfloat16)
    assert (call.v.shape, call.v.dtype) == ((300, 7, 2, 32), torch.float8_e4m3fn)
    assert all(tensor.transpose(-3, -2).is_contiguous() for tensor in (call.q, call.k, call.v, out))
    names = ("scale", "q_scale", "k_scale", "v_scale", "out_scale", "causal")
    assert [call.options[name] for name in names] == [0.05, 0.5, 0.25, 2, 4, False]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["-b=4", "-query_lens=3, 2", "-kv_lens=9"], [(3, 9), (2, 9), (2, 9), (2, 9)]),
        (["-b=2", "-query_lens=", "-kv_lens=-1", "-s=4", "-s_k=11"], [(4, 11), (4, 11)]),
        (["-query_lens=0,-1,5", "-kv_lens", "7,7,0", "-s=2"], [(0, 7), (2, 7), (5, 0)]),
        (["-b=1", "-kv_lens="], [(1, 1024)]),
        (["-b=1"], [(1, 1328)]),
    ],
    ids=str,
)
def test_lengths(runner, flags, wanted):
    result = runner(*QUICK, *flags)
    assert result.status == 0, result.text
    assert lengths(result) == wanted


@pytest.mark.parametrize("flags", [["-nb=4"], ["-nb=1", "-prec=fp8"], ["-nb=15", "-iperm=1"]])
def test_a_small_pool_is_drawn_from_with_repeats(runner, flags):
    result = runner(*QUICK, *flags)
    assert result.status == 0, result.text
    assert lengths(result) == [(1, 1328), (5, 18), (129, 463)]
    assert f"-nb={len(result.call.k)}" == flags[0]
    assert result.call.k.float().isfinite().all() and "with repeats" in result.text
    assert set(result.call.indices[2].flatten().tolist()) <= set(range(len(result.call.k)))


def test_seeds(runner):
    fixed, again, other, drawn, redrawn = (runner(*QUICK, f"-seed={n}") for n in (5, 5, 6, 0, 0))
    assert torch.equal(fixed.call.q, again.call.q)
    assert not torch.equal(fixed.call.q, other.call.q)
    assert not torch.equal(drawn.call.q, redrawn.call.q)
    printed = re.search(r"seed=(\d+)", drawn.text)[1]
    assert torch.equal(drawn.call.q, runner(*QUICK, f"-seed={printed}").call.q)


def test_warmup_and_repeat(runner, monkeypatch):
    passes = []
    monkeypatch.setattr(
        "tilewright._measuring.timing.make_timer", lambda *_: lambda n: passes.append(n) or 1
    )
    runner(*QUICK, "-warmup=3", "-repeat=7")
    assert passes == [3, 7]


def test_an_output_that_overflows_its_type_is_not_wrong(runner):
    assert runner(*QUICK, "-scale_out=1e-4").status == 0


def test_a_wrong_result_fails_unless_it_is_not_verified(runner, monkeypatch):
    monkeypatch.setattr(Problem, "run", lambda _, out: out.zero_())
    result = runner(*QUICK)
    assert (result.status, "WRONG" in result.text) == (1, True)
    result = runner(*QUICK, "-v=0")
    assert (result.status, "not verified" in result.text) == (0, True)


@pytest.mark.parametrize(
    "flag",
    [
        *("-prec=int4", "-b=0", "-b=x", "-h=0", "-h_k=3", "-h_k=0", "-d=600", "-bs=0", "-nb=0"),
        *("-nb=500000000", "-query_lens=1;2", "-query_lens=0", "-kv_lens=-2", "-s=-4", "-s_k=1.5"),
        *("-scale_s=nan", "-scale=inf", "-scale_out=0", "-iperm=2", "-operm=x", "-causal=2"),
        *("-v=2", "-seed=-1", "-warmup=-1", "-repeat=0", "-bogus=1", "-verify=1", "-mask=1"),
    ],
)
def test_a_bad_flag_is_named(runner, flag):
    result = runner(flag)
    assert (result.status, result.calls) == (2, 0)
    assert re.search(rf"error: .*{flag.partition('=')[0]}\b", result.text), result.text


@pytest.mark.parametrize("flags", [["--help"], ["-h"], ["-h", "-b=2"]])
def test_help(runner, flags):
    result = runner(*flags)
    assert (result.status, "-scale_out" in result.text, result.calls) == (0, True, 0)


def test_h_with_a_value_counts_heads(runner):
    assert runner(*QUICK, "-h", "3").call.q.shape[1] == 3
