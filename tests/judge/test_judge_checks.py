"""The judge's arithmetic: references, tolerances, charged time, grades and suites."""

from itertools import groupby
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch

from tilewright.judge import problems, report
from tilewright.judge.devices import open_device
from tilewright.judge.errors import EntryError, JudgeError
from tilewright.judge.grading import Timing, charge
from tilewright.judge.results import Outcome, Result
from tilewright.judge.suite import Case, load_suite
from tilewright.judge.watch import Activity, busy_seconds

LONG = Case((1, 1, 8192, 64))


def definition(q, k, v, causal=False):
    logits = q.double() @ k.double().mT * 0.5
    if causal:
        logits += torch.full_like(logits, -torch.inf).triu(1)
    return logits.softmax(-1) @ v.double()


def inputs(*shape):
    generator = torch.Generator().manual_seed(0)
    return [(0.5 * torch.randn(shape, generator=generator)).half() for _ in range(3)]


@pytest.mark.parametrize("causal", [False, True])
def test_reference_matches_the_definition_in_chunks_and_on_sampled_rows(monkeypatch, causal):
    monkeypatch.setattr(problems, "_CHUNK_ELEMENTS", 200)
    q, k, v = inputs(3, 50, 8)
    rows = torch.randint(50, (3, 7), generator=torch.Generator().manual_seed(1))
    index = rows[..., None].expand(-1, -1, 8)
    actual = problems.exact_attention(q.gather(1, index), k, v, rows, Case((1, 3, 50, 8), causal))
    torch.testing.assert_close(actual, definition(q, k, v, causal).gather(1, index).float())


def test_row_bound_catches_what_allclose_passes():
    q, k, v = inputs(1, 8192, 64)
    q = q[:, :16]
    expected = definition(q, k, v).float()
    problems.compare(expected.half(), expected)
    problems.compare(expected.bfloat16(), expected)
    fp8 = definition(*(tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v)))
    for shortcut in (fp8, definition(q, k[:, :-64], v[:, :-64]), expected * 1.02):
        assert torch.allclose(shortcut.float(), expected, atol=1e-2, rtol=1e-2)
        with pytest.raises(EntryError, match="relative error"):
            problems.compare(shortcut.half(), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0, 1.03])
def test_one_wrong_element_fails(value):
    output = torch.ones(4, 64, dtype=torch.float16)
    output[3, 63] = value
    with pytest.raises(EntryError):
        problems.compare(output, torch.ones(4, 64))


def test_sampled_check_sees_every_head(monkeypatch):
    monkeypatch.setattr(problems, "_SAMPLING_BUDGET", 0)
    case = Case((4, 8, 64, 16), causal=True)
    table = problems.Table(open_device("cpu"), case.tensor_bytes)
    table.deal(case, problems.Pattern.DOMINANT_KEY)
    q, k, v, output = (problems.view(buffer.tensor, case) for buffer in table.buffers)
    output.copy_(definition(q, k, v, causal=True))
    table.check(case, sample=True)
    output[3, 7] = 0
    with pytest.raises(EntryError, match="wrong output"):
        table.check(case, sample=True)
    table.close()


def test_device_time_sums_launches_on_any_stream_and_counts_overlap_once():
    spans = [(7, 0, 10), (7, 20, 30), (9, 25, 45), (9, 26, 27), (11, 100, 101)]
    assert busy_seconds(Activity("any", *span) for span in spans) == pytest.approx(36e-9)


def test_charged_time_on_an_accelerator():
    gpu = SimpleNamespace(activity="traced", peak_flop_rate=lambda: LONG.flop / 1e-3)
    reference = Timing([0.011] * 3, 0.010)
    assert charge(gpu, LONG, reference, Timing([0.0065] * 3, 0.005)) == (0.010, 0.005)
    untraced_work = charge(gpu, LONG, reference, Timing([0.051] * 3, 0.002))
    assert untraced_work[1] == pytest.approx(0.049)
    with pytest.raises(EntryError, match="between calls"):
        charge(gpu, LONG, reference, Timing([0.005] * 3, 0.050))
    with pytest.raises(EntryError, match="impossible speed"):
        charge(gpu, LONG, reference, Timing([0.002] * 3, 0.0009))


def test_charged_time_on_the_cpu_is_the_mean_and_has_a_floor():
    cpu = open_device("cpu")
    assert charge(cpu, LONG, Timing([1.0, 1.0]), Timing([1.0, 1.0, 4.0])) == (1.0, 2.0)
    with pytest.raises(EntryError, match="impossible speed"):
        charge(cpu, LONG, Timing([1.0]), Timing([1e-7]))


@pytest.mark.parametrize(
    ("passed", "ratios", "verdict", "score"),
    [
        (20, [], "correctness 38.1 + performance 0", 38),
        (21, [1, 1], "correctness 40 + performance 60", 100),
        (21, [0.9993], "correctness 40 + performance 60", 100),
        (21, [0.998], "correctness 40 + performance 59.9", 99),
        (21, [5, None], "correctness 40 + performance 150", 190),
    ],
)
def test_grade(passed, ratios, verdict, score):
    cases = [Outcome("test", LONG, error=None if n < passed else "wrong") for n in range(21)]
    timings = [Outcome("shape", LONG, (1, 1), None if r else "wrong", r or 0, 1) for r in ratios]
    line = report.verdict(Result("entry.py", 21, cases=cases, timings=timings))
    assert (line["verdict"], line["score"]) == (verdict, score)
    assert len(line["comment"].splitlines()) == 21 + len(ratios)


def test_contest_suite():
    suite = load_suite("contest", "cuda")
    kind_of = attrgetter("causal", "dtype")
    assert {(c.std, c.sm_scale) for c in suite.correctness + suite.performance} == {(0.5, 0.5)}
    assert (suite.calls, [case.shape[:2] for case in suite.performance]) == (30, [(128, 8)] * 6)
    groups = [(*key, len(list(run))) for key, run in groupby(suite.correctness, kind_of)]
    assert groups == [
        *((False, "fp16", 6), (True, "fp16", 6), (False, "fp16", 4), (True, "fp16", 4)),
        (False, "bf16", 1),
    ]
    assert [case.shape[2] for case in suite.performance] == [1024, 1024, 2048, 2048, 4096, 8192]
    on_cpu = load_suite("contest", "cpu").performance
    assert [(c.shape[2:], c.causal) for c in on_cpu] == [
        (c.shape[2:], c.causal) for c in suite.performance
    ]


def test_leading_zeros_are_not_octal(tmp_path):
    text = "calls: 010\ntime_limit: 060\ncorrectness: [{shape: [1, 024, 0128, 064]}]"
    (tmp_path / "suite.yaml").write_text(text)
    suite = load_suite(str(tmp_path / "suite.yaml"), "cpu")
    assert (suite.calls, suite.time_limit, suite.correctness[0].shape) == (10, 60, (1, 24, 128, 64))


def test_failed_shape_has_a_ratio_of_0():
    result = Result("entry.py", timings=[Outcome("shape 1", LONG, (8, 8), "wrong")])
    [shape] = report.details(result)["perf_details"]
    assert (shape["error"], shape["ratio"]) == ("wrong", 0)


def test_suite_as_saved_on_windows(tmp_path):
    text = (
        "correctness:\r\n- shape: [1, 2, 3, 4]\r\n  causal: yes\r\n  dtype: BF16\r\n  std: 1e-1\r\n"
    )
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "suite.yaml").write_bytes(text.encode(encoding))
        suite = load_suite(str(tmp_path / "suite.yaml"), "cpu")
        assert suite.correctness == (Case((1, 2, 3, 4), True, "bf16", std=0.1),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("correctness: []", "at least one case"),
        ("calls: 1\ncorrectness: ]", "line 2: not valid YAML"),
        ("calls: 1\ncalls: 2", "line 2: the key 'calls' is given twice"),
        ("correctness: [{shape: [1, 1, 0, 8]}]", "correctness case 1: shape must be"),
        ("correctness: [{shape: [9999, 9999, 9999, 8]}]", "more than 2\\^32"),
        ("correctness: [{shape: [1, 1, 8, 8], casual: true}]", "unknown key 'casual'"),
        ("correctness: [{shape: [1, 1, 8, 8], causal: 'false'}]", "true or false"),
        ("correctness: [{shape: [1, 1, 8, 8], dtype: fp8}]", "fp16 or bf16"),
        ("correctness: [{shape: [1, 1, 8, 8], std: '0,5'}]", "std must be a positive number"),
        ("correctness: [{shape: [1, 1, 8, 8]}]\ncalls: 0", "calls must be"),
        pytest.param("#" * 300_000, "at most 256 KiB", id="huge"),
    ],
)
def test_bad_suite_is_explained(tmp_path, text, message):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(JudgeError, match=message):
        load_suite(str(tmp_path / "suite.yaml"), "cpu")


@pytest.mark.parametrize(
    ("least", "most", "label"),
    [
        (0, 39, "Fail"),
        (40, 59, "Pass"),
        (60, 79, "Good"),
        (80, 99, "Very good"),
        (100, 250, "Excellent"),
    ],
)
def test_only_the_summary_labels_the_grade(least, most, label):
    for grade in (least, most):
        cases = [Outcome("test", LONG, error=None if n < grade else "wrong") for n in range(40)]
        timing = Outcome("shape", LONG, reference_seconds=max(grade - 40, 0), entry_seconds=60)
        result = Result("entry.py", 40, cases=cases, timings=[timing])
        assert report.summary(result).endswith(f"] {grade}  {label}")
        assert label not in str((report.verdict(result), report.details(result)))
