"""The accuracy rule for GEMMs and expert layers, as a check that says where a result is wrong.

The rule: against fp64, at most twice the largest error of plain PyTorch in the output's type, plus
`2 * eps * max|exact| + 1e-6`. A tensor core cuts its sums short where fp32 would round them, for
PyTorch as for us, so on a GPU that loss is allowed too. It matters only in an fp32 output.

In 16 bits the rule is some 2% of the largest value, enough to hide a lost term. So a strict check
also holds each value of a GEMM to fp32 sums that are rounded once.

A GPU may round narrow weights to a's type, as plain PyTorch does, if the output is no finer. The
strict check allows for that. The rule stays as it is.

A norm leaves a's rows in a's type, so the rule is then for the coarser of that and the output's. A
kernel may round them before or after it divides by their size, so there is no strict check.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.testing.accuracy import as_ranges
from tilewright.testing.problem import is_fp8
from tilewright.testing.product_oracle import (
    activate,
    has_small_blocks,
    multiply,
    rounded,
    rounds_inputs,
    routing_of,
    rows_of,
    run_experts,
    run_routed,
)
from tilewright.testing.products import AnyProduct, ExpertLayer, Product, RoutedLayer

# These are relative to the largest sum.
_FP32_SUM_ERROR = 2.0**-16  # With room for a fast exponential in the activation.
_FP8_CORE_ERROR = 2.0**-9  # Hopper keeps about 14 bits through each 128 terms.
_TERMS_A_TRUNCATION = 16  # Other tensor-core sums lose up to one bit of fp32 this often.
_STEEPEST_ACTIVATION = 1.13  # GELU's.


class _Answer(NamedTuple):
    exact: Tensor
    rule: Tensor
    strict: Tensor


class ProductExpectation:
    """The right answer to a GEMM or an expert layer, worked out once."""

    @torch.no_grad()
    def __init__(self, problem: AnyProduct, rows: Sequence[int] | None = None) -> None:
        """Runs the oracle on the values that the tensors hold now, for these rows or for all."""
        self._problem = problem
        self._rows = None if rows is None else sorted(set(rows))
        self._ends = None
        if isinstance(problem, ExpertLayer):
            self._answer = _solve_layer(problem, self._rows)
        elif isinstance(problem, RoutedLayer):
            self._answer = _solve_routed(problem, self._rows)
        else:
            self._answer = _solve_product(problem, self._rows)
            self._ends = None if problem.offsets is None else problem.offsets.long().clone()

    @torch.no_grad()
    def fault(self, out: Tensor, *, strict: bool = True) -> str | None:
        """What is wrong with a result, in two lines, or None if it is right."""
        problem, answer = self._problem, self._answer
        if out.shape != problem.out_shape or out.dtype != problem.out_dtype:
            wanted = f"{problem.out_dtype} {problem.out_shape}"
            return f"out is {out.dtype} {tuple(out.shape)}, not {wanted}"
        got = rows_of(out, self._rows).double()
        error = (got - answer.exact).abs()
        if (error <= (answer.strict if strict else answer.rule)).all():  # NaN makes this false.
            return None
        if (error <= answer.rule).all():
            return f"meets the rule, but not the strict bound: {self._locate(got, answer.strict)}"
        return self._locate(got, answer.rule)

    def _locate(self, got: Tensor, bound: Tensor) -> str:
        exact = self._answer.exact
        error = (got - exact).abs()
        wrong = ~(error <= bound)
        by_batch = wrong.reshape(-1, *wrong.shape[-2:])
        numbers = torch.tensor(self._rows or range(wrong.shape[-2]), device=wrong.device)
        rows = numbers[by_batch.any(dim=2).any(dim=0)]
        places = f"rows {as_ranges(rows)}; columns {as_ranges(by_batch.any(1).any(0).nonzero())}"
        if self._ends is not None:
            groups = torch.searchsorted(self._ends, rows, right=True)
            places = f"groups {as_ranges(groups)}; {places}"
        elif wrong.dim() == 3:
            places = f"products {as_ranges(wrong.flatten(1).any(dim=1).nonzero())}; {places}"

        # Near 0 for misplaced values, below 1 where terms are lost, above where they count twice.
        finite = wrong & got.isfinite()
        slope = (got * exact)[finite].sum() / exact[finite].square().sum()
        worst = error.nan_to_num(nan=math.inf).masked_fill(~wrong, -1).argmax()
        at = tuple(map(int, torch.unravel_index(worst.cpu(), wrong.shape)))
        return (
            f"{int(wrong.sum())} of {wrong.numel()} wrong ({int(got.isnan().sum())} NaN,"
            f" {int((wrong & (got == 0)).sum())} zero, slope {float(slope):.2f}) in {places}\n"
            f"  worst at {[*at[:-2], int(numbers[at[-2]]), at[-1]]}: {float(got[at]):.6g},"
            f" not {float(exact[at]):.6g} +- {float(bound.expand_as(got)[at]):.2g}"
        )


def _peak(values: Tensor) -> Tensor:
    return values.abs().max() if values.numel() else values.new_zeros(())


def _rule(exact: Tensor, plain: Tensor, dtype: torch.dtype) -> Tensor:
    return 2 * _peak(plain.double() - exact) + 2 * torch.finfo(dtype).eps * _peak(exact) + 1e-6


def _core_error(operand: Tensor) -> float:
    """What a tensor core may lose in a sum along this operand's rows."""
    if operand.is_cpu or operand.dtype in (torch.float32, torch.int8):
        return 0.0
    if is_fp8(operand.dtype):
        return _FP8_CORE_ERROR
    return torch.finfo(torch.float32).eps * operand.shape[-1] / _TERMS_A_TRUNCATION


def widening_error(problem: Product) -> float:
    """What a sum may lose where a GPU rounds narrow weights' true values to 16 bits."""
    a, b = problem.a, problem.b
    if a.is_cpu or a.dtype in (torch.float32, torch.int8):
        return 0.0
    if is_fp8(a.dtype):
        wide, widens = torch.bfloat16, has_small_blocks(problem)
    else:
        wide, widens = a.dtype, not isinstance(b, Tensor) or b.dtype != a.dtype
    eps = torch.finfo(wide).eps
    return eps if widens and torch.finfo(problem.out_dtype).eps >= eps else 0.0


def _sensitivity(sums: Tensor, options: dict[str, Any]) -> Tensor:
    """How far each result moves, if each of its sums moves by 1."""
    if not options.get("gated"):
        return sums.new_ones(())
    gate, up = sums.abs().tensor_split(2, dim=-1)
    return gate + _STEEPEST_ACTIVATION * up


def _solve_product(problem: Product, rows: Sequence[int] | None) -> _Answer:
    dtype, options = problem.out_dtype, problem.options
    sums = multiply(problem, rows, torch.float64)
    if dtype == torch.int32:
        none = sums.new_zeros(())
        return _Answer(activate(sums.long().int(), options).double(), none, none)

    stored = torch.finfo(dtype)
    exact = activate(sums, options).clamp(stored.min, stored.max)
    plain = activate(multiply(problem, rows, torch.bfloat16 if is_fp8(dtype) else dtype), options)
    plain = rounded(plain, dtype)
    reach = _peak(sums) * _sensitivity(sums, options)
    core_error = _core_error(problem.a) * reach
    if options.get("norm_weight") is not None:
        coarser = max(dtype, problem.a.dtype, key=lambda each: torch.finfo(each).eps)
        rule = _rule(exact, plain, coarser) + core_error
        return _Answer(exact, rule, rule)

    rule = _rule(exact, plain, dtype) + core_error
    strict = stored.eps * (exact.abs() + stored.tiny) + _FP32_SUM_ERROR * reach + core_error
    strict += widening_error(problem) * reach
    if problem.offsets is not None:
        numbers = torch.tensor(range(len(exact)) if rows is None else rows, device=exact.device)
        in_a_group = numbers < (problem.offsets[-1] if len(problem.offsets) else 0)
        rule = rule * in_a_group[:, None]
    return _Answer(exact, rule, strict.minimum(rule))


def _plain_type(layer: ExpertLayer | RoutedLayer) -> torch.dtype:
    # Any difference in a hidden value may tip its rounding to fp8, as it often does in bf16.
    return torch.bfloat16 if rounds_inputs(layer) else layer.out_dtype


def _solve_layer(layer: ExpertLayer, tokens: Sequence[int] | None) -> _Answer:
    dtype = _plain_type(layer)
    exact = run_experts(layer, tokens, torch.float64)
    rule = _rule(exact, run_experts(layer, tokens, dtype), dtype)
    has_an_expert = (exact != 0).any(dim=1, keepdim=True)
    return _Answer(exact, rule, rule * has_an_expert)


def _solve_routed(layer: RoutedLayer, tokens: Sequence[int] | None) -> _Answer:
    dtype = _plain_type(layer)
    exact = run_routed(layer, tokens, torch.float64)
    rule = _rule(exact, run_routed(layer, tokens, dtype), dtype)
    # Where either of two experts is a right choice, any number passes.
    close_calls = rows_of(routing_of(layer).close_calls[:, None], tokens)
    rule = torch.where(close_calls, torch.finfo(dtype).max, rule)
    return _Answer(exact, rule, rule)
