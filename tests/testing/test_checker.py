"""The oracle agrees with torch's own attention, and the checks built on it can fail."""

import math
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, build, label, normal
from torch.nn.functional import scaled_dot_product_attention

from tilewright.testing import Expectation, Sample, Spec, dense_problem, oracle
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, guards_intact, poisoned

all_types = pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)


def by_torch(problem, mask=None):
    tensors = (problem.q.double(), problem.k.double(), problem.v.double())
    out = scaled_dot_product_attention(*tensors, attn_mask=mask, enable_gqa=True)
    return out.to(problem.q.dtype)


def test_the_oracle_agrees_with_torch(device):
    slopes, mask = normal([4], device).abs() / 9, normal((30, 50), device)
    spec = Spec(device=device, kv_heads=2, dtype=FP32)
    problem = dense_problem(2, 30, 50, spec, window=(9, 3), alibi_slopes=slopes, mask=mask)
    distance = torch.arange(20, 50, device=device)[:, None] - torch.arange(50, device=device)
    bias = mask.double() - slopes[:, None, None].double() * distance.abs()
    bias.masked_fill_((distance > 9) | (distance < -3), -math.inf)
    assert Expectation(problem).fault(by_torch(problem, bias)) is None


def test_the_answer_does_not_depend_on_how_the_work_is_cut(device, kind, monkeypatch):
    problem = build(kind, [(3, 9), (0, 4), (2, 0), (20, 40)], Spec(device=device), causal=True)

    def in_order():
        answer = oracle.solve(problem, Sample())
        return answer.rows.exact[(answer.request * 100 + answer.query).argsort()]

    whole = in_order()
    monkeypatch.setitem(oracle._BUDGET, device.type, 1500)
    torch.testing.assert_close(in_order(), whole, rtol=0, atol=1e-13)


@all_types
@pytest.mark.parametrize("strict", [False, True])
def test_nan_zeros_and_a_dropped_tile_fail(device, dtype, strict):
    problem = dense_problem(1, 256, 1024, Spec(device=device, heads=2, dtype=dtype))
    expectation, right = Expectation(problem), by_torch(problem)
    assert expectation.fault(right, strict=strict) is None

    one_nan, last_rows_unwritten = right.clone(), right.clone()
    one_nan[0, 1, 7, 9] = math.nan
    last_rows_unwritten[:, 1, -64:] = 0
    last_keys_dropped = by_torch(replace(problem, k=problem.k[:, :, :-64], v=problem.v[:, :, :-64]))
    for wrong in (one_nan, right * 0, right / 0, last_rows_unwritten, last_keys_dropped):
        assert expectation.fault(wrong, strict=strict)
    assert "heads 1; rows 7; columns 9" in expectation.fault(one_nan, strict=strict)
    assert "heads 1; rows 192-255;" in expectation.fault(last_rows_unwritten, strict=strict)


def test_the_row_bound_sees_a_dropped_tile_that_the_rule_alone_allows(device):
    problem = dense_problem(1, 4096, 4096, Spec(device=device, heads=1, dim=64), causal=True)
    keep = torch.ones(4096, 4096, dtype=torch.bool, device=device).tril()
    keep[-128:, :32] = False
    expectation, wrong = Expectation(problem, Sample(rows=range(-128, 8))), by_torch(problem, keep)
    assert expectation.fault(wrong, strict=False) is None
    assert "row bound" in expectation.fault(wrong)


def test_a_wrong_lse_fails(device):
    problem = dense_problem(1, 9, 50, Spec(device=device, dtype=FP16))
    lse = (problem.q.double() @ problem.k.double().mT / 128**0.5).logsumexp(-1).float()
    expectation, out = Expectation(problem), by_torch(problem)
    assert expectation.fault(out, lse) is None
    for wrong in (lse + 0.01, lse / math.log(2), lse * math.nan, lse - math.inf, lse.half()):
        assert "lse" in expectation.fault(out, wrong)


def test_padding_and_rows_with_no_keys_must_be_zeros(device):
    problem = build("packed", [(2, 0)], Spec(device=device), padding=2)
    for row, message in ((1, "rows 1;"), (3, "padding rows 3")):
        out = torch.zeros_like(problem.q)
        assert Expectation(problem).fault(out) is None
        out[row, 0, 0] = 1e-7
        assert message in Expectation(problem).fault(out)


def test_a_sample_checks_its_own_rows_only(device):
    problem = dense_problem(3, 20, 20, Spec(device=device, kv_heads=2))
    expectation = Expectation(problem, Sample(requests=[2], kv_heads=[1], rows=[-1]))
    out = torch.zeros_like(problem.q)
    assert "requests 2; heads 2-3; rows 19;" in expectation.fault(out)
    out[2, 2:, -1] = by_torch(problem)[2, 2:, -1]
    assert expectation.fault(out) is None


def test_fp8_queries_are_held_to_five_percent(device):
    problem = build("paged", [(9, 90)], Spec(device=device, dtype=E4M3))
    exact, expectation = oracle.solve(problem, Sample()).rows.exact, Expectation(problem)
    assert expectation.fault((exact * 1.04).to(BF16)) is None
    assert "L2 error is 6.0%" in expectation.fault((exact * 1.06).to(BF16))
    assert expectation.fault((exact * math.nan).to(BF16))


@pytest.mark.parametrize("layout", ALIGNED_LAYOUTS + AWKWARD_LAYOUTS)
def test_guards_notice_a_stray_write(device, layout):
    for stray in (-1, 1):
        tensor = poisoned((2, 3, 8), BF16, device, layout)
        assert tensor.isnan().all()
        assert guards_intact(tensor.zero_())
        tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + stray).zero_()
        assert not guards_intact(tensor)
