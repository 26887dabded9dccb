"""`tilewright bench step`, with tiny models."""

import json

import pytest
import torch
from rich.console import Console

from tilewright.bench.ceilings import Ceilings
from tilewright.bench.step import command, measure, plan, report, tracing
from tilewright.bench.step.floors import counting_experts, floors
from tilewright.bench.step.forward import Forward, Work
from tilewright.bench.step.models import MODELS, build
from tilewright.bench.step.shares import Kernel, shares
from tilewright.cli import main

CEILINGS = Ceilings(680, "bf16", 3176)
SIDES = {"tilewright", "transformers"}
LAYER = {
    "llama-1b": ["qkv", "attention", "o", "gate_up", "down"],
    "qwen3-30b": ["qkv", "attention", "o", "router", "experts"],
}


def tiny(name, device):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    return build(MODELS[name].shrunk(), dtype, device, 256)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "measure_ceilings", lambda *_: CEILINGS)
    monkeypatch.setattr(plan, "NEW_TOKENS", 3)
    path = tmp_path / "step.json"

    def run(*flags):
        words = ["bench", "step", "--cpu", "--window=1", "--rounds=1", f"--json={path}", *flags]
        try:
            status = main(words)
        except SystemExit as refusal:
            status = refusal.code
        rows = json.loads(path.read_text())["rows"] if path.exists() else []
        return status, {row["name"]: row for row in rows}

    return run


def test_the_usual_rows_are_checked_and_timed_on_both_sides(bench, capsys):
    status, rows = bench()
    steps = ["llama-8b-1", "llama-8b-32", "llama-8b-prefill-256", "llama-1b-1", "llama-1b-32"]
    steps.append("qwen3-30b-1")
    generations = [f"{model}-generate" for model in ("llama-8b", "llama-1b", "qwen3-30b")]
    assert (status, list(rows)) == (0, steps + generations)
    for row in map(rows.get, steps):
        assert row["logits_difference"] < 1e-4 and row["microseconds"].keys() == SIDES
        assert min(*row["microseconds"].values(), *row["floors"].values()) > 0
    assert rows["qwen3-30b-1"]["experts_chosen"] == [8, 8]
    weights = sum(weight.nbytes for weight in tiny("llama-8b", torch.device("cpu")).parameters())
    for row in map(rows.get, generations):
        assert row["tokens_per_second"].keys() == row["peak_bytes"].keys() == SIDES
    assert min(rows["llama-8b-generate"]["peak_bytes"].values()) > weights
    assert "speed-up" in capsys.readouterr().out


def test_a_sweep_of_another_model_without_the_other_parts(bench):
    flags = "--models=qwen2.5-0.5b", "--requests=2,5", "--prefill=7", "--skip=peer,generate"
    status, rows = bench(*flags)
    assert (status, list(rows)) == (0, [f"qwen2.5-0.5b-{end}" for end in (2, 5, "prefill-7")])
    assert all(row["microseconds"].keys() == {"tilewright"} for row in rows.values())


def test_wrong_logits_get_no_speed_up(bench, capsys, monkeypatch):
    def accelerate_badly(stock):
        model = accelerated_copy(stock)
        model.model.layers[1].self_attn.o_proj.weight.zero_()
        return model

    accelerated_copy = measure.accelerated_copy
    monkeypatch.setattr(measure, "accelerated_copy", accelerate_badly)
    status, rows = bench("--only=llama-1b-1")
    assert status == 1 and "the logits differ" in rows["llama-1b-1"]["errors"]["check"]
    assert "WRONG" in capsys.readouterr().out


def test_a_part_that_fails_loses_no_other(bench, capsys, monkeypatch):
    def fail(*_):
        raise RuntimeError("no")

    def capture_only_ours(forward):
        sides.append(forward)
        (capture if len(sides) % 2 else fail)(forward)

    sides, capture = [], Forward.capture
    monkeypatch.setattr(Forward, "capture", capture_only_ours)
    monkeypatch.setattr(command, "measure_ceilings", fail)
    monkeypatch.setattr(command, "build", lambda m, *rest: (fail if m.tied else build)(m, *rest))
    status, rows = bench("--models=llama-1b,llama-8b", "--requests=1")
    assert status == 1
    assert {name: list(row["errors"]) for name, row in rows.items()} == {
        "llama-1b-1": ["step"],
        "llama-8b-1": ["peer"],
        "llama-1b-generate": ["generate"],
        "llama-8b-generate": [],
    }
    assert rows["llama-8b-1"]["microseconds"].keys() == {"tilewright"}
    assert "There are no floors" in capsys.readouterr().out


def test_a_run_that_measures_nothing_keeps_earlier_results(bench, tmp_path, monkeypatch):
    earlier = {"suite": "step", "device": "CPU", "rows": [{"name": "earlier"}]}
    (tmp_path / "step.json").write_text(json.dumps(earlier))
    monkeypatch.setattr(command, "build", lambda *_: 1 / 0)
    assert bench("--only=llama-1b-1") == (1, {"earlier": {"name": "earlier"}})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--models=llama", "--models must be among"),
        ("--requests=1,0", "from 1 to 1000"),
        ("--prefill=", "from 1 to 131072"),
        ("--skip=check", "must be among peer"),
        ("--only=x", "matches none"),
        ("--backend=cpu", "--backend does not apply"),
    ],
)
def test_wrong_flags(bench, capsys, flag, message):
    assert bench(flag) == (2, {})
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [["gemm", "--requests=2"], ["step", "gemm"]])
def test_it_shares_no_run_or_flag_with_other_suites(capsys, words):
    assert main(["bench", *words]) == 2
    assert "the step suite" in capsys.readouterr().err


@pytest.mark.parametrize("work", [Work(2, 64), Work(1, 8, prefill=True)])
def test_the_context_neither_drifts_nor_fills_the_cache(device, work):
    forward = Forward(measure.accelerated_copy(tiny("llama-1b", device)), work)
    forward.capture()
    first, lengths = forward.first_logits(), []
    forward.rewind()
    for _ in range(96):
        forward.step()
        lengths.append(int(forward.cache.get_seq_length()))
    assert max(lengths) <= forward.cache.layers[0].max_cache_len
    assert sum(lengths) / len(lengths) == pytest.approx(work.keys, abs=0.5)
    torch.testing.assert_close(forward.first_logits(), first, atol=0.02, rtol=0.02)


def test_tokens_spread_over_the_experts():
    stock = tiny("qwen3-30b", torch.device("cpu"))
    forward = Forward(stock, Work(16, 64))
    with counting_experts(stock) as counts:
        forward.first_logits()
    assert counts == [16, 16]


def test_floors():
    """Against totals worked out from the published sizes."""
    decode = floors(MODELS["llama-8b"], Work(32, 1024), [], 2, CEILINGS)
    weights = 8_030_261_248 - 128256 * 4096 - 65 * 4096  # Less the embedding and the norms.
    assert sum(decode.values()) == pytest.approx((2 * weights + 32 * 1024 * 131072) / 3176e3)
    prefill = floors(MODELS["llama-8b"], Work(1, 4096, prefill=True), [], 2, CEILINGS)
    assert prefill["down"] == pytest.approx(32 * 2 * 4096 * 4096 * 14336 / 680e6)
    assert prefill["attention"] == pytest.approx(32 * 32 * 2 * 128 * 4096 * 4097 / 680e6)
    assert prefill["head"] == decode["head"]
    experts = floors(MODELS["qwen3-30b"], Work(2, 1024), [9, 16], 2, CEILINGS)["experts"]
    assert experts == pytest.approx(25 * 3 * 768 * 2048 * 2 / 3176e3)


def records(*passes):
    """Each word is a kernel's name, then the microseconds by which it outlasts the one before.

    A kernel starts just after the one before it, as under programmatic dependent launch.
    """
    kernels, start, end = [], 0, 0
    for word in " ".join(passes).split():
        name, _, length = word.partition("+")
        start = end if name == "|" or kernels[-1].name == "|" else start + 1
        kernels.append(Kernel(name, start, end := end + int(length or 1) * 1000))
    return kernels[::-1]


MARKED = "| embed | new | | plan attend merge | copy | new | |"
PARTS = ["qkv", "attention", "o"]
PLAIN = "| embed+1 new+20 plan+2 attend+8 merge+3 copy+4 new+10 |"


def summary(found):
    return {share.part: (share.launches, share.microseconds) for share in found}


def test_overlapping_kernels_share_the_step_by_their_ends_and_calls():
    found = shares(records("| merge |", MARKED, PLAIN, PLAIN), "|", PARTS, 2)
    assert summary(found) == {"qkv": (1, 20), "attention": (3, 13), "o": (1, 10), "other": (2, 5)}
    assert found[1].kernels == {"plan": 2, "attend": 8, "merge": 3}


def test_a_kernel_that_ends_before_an_earlier_one_has_no_share():
    early = PLAIN.replace("plan+2 attend+8", "plan+-5 attend+15")
    assert summary(shares(records(MARKED, early), "|", PARTS, 1))["attention"] == (3, 13)


def test_a_slow_replay_or_a_lost_record_changes_nothing():
    passes = PLAIN.replace("plan+2 ", ""), PLAIN, PLAIN.replace("new+20", "new+90"), PLAIN
    found = shares(records(MARKED, *passes), "|", PARTS, 4)
    assert found == shares(records(MARKED, PLAIN), "|", PARTS, 1)


def test_launches_that_the_markers_changed_are_matched_by_name():
    found = shares(records(MARKED, PLAIN.replace("embed+1", "zero+6 embed+1")), "|", PARTS, 1)
    assert summary(found) == {"qkv": (1, 20), "attention": (3, 13), "o": (1, 10), "other": (3, 11)}


def test_a_profile_that_lacks_markers_is_an_error():
    with pytest.raises(RuntimeError, match="recorded 0 of 10 marker"):
        shares([], "|", PARTS, 1)


def test_the_table_of_shares(capsys):
    row = measure.StepRow("mine", "llama-1b", Work(1, 64), floors={"qkv": 15.0})
    row.shares = shares(records(MARKED, PLAIN), "|", PARTS, 1)
    report.show([row], Console(width=160))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["qkv", "1", "20.0", "41.7%", "15.0", "75.0%", "20.00", "15.00"] in lines
    assert ["all", "7", "48.0"] in lines


def captured(name, device):
    forward = Forward(measure.accelerated_copy(tiny(name, device)), Work(2, 64))
    forward.capture()
    return forward


@pytest.mark.parametrize("name", LAYER)
def test_each_call_is_marked_and_named(name, monkeypatch):
    marks = []
    monkeypatch.setattr(tracing, "_mark", lambda: marks.append("|"))
    monkeypatch.setattr(tracing, "_kernels_of", lambda work: work())
    monkeypatch.setattr(tracing, "shares", lambda _, __, parts, replays: parts)
    parts = tracing.trace(captured(name, torch.device("cpu")), 3)
    assert [part for part in parts if part != "other"] == [*LAYER[name] * 2, "head"]
    assert len(marks) == 2 * (2 * len(parts) + 2) + 2 * 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYER)
def test_the_profiler_finds_each_calls_kernels(name):
    found = tracing.trace(captured(name, torch.device("cuda")), 3)
    calls = {share.part: share.calls for share in found if share.part != "other"}
    assert calls == {**dict.fromkeys(LAYER[name], 2), "head": 1}
    assert all(share.launches >= share.calls for share in found)
