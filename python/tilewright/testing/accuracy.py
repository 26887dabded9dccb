"""The accuracy rule as a check that says where a result is wrong.

The rule: against fp64, at most twice the largest error of plain PyTorch in the output's type, plus
`2 * eps * max|exact| + 1e-6`. Under fp8 queries it is 5% in relative L2 error instead.

That is one bound for the whole output, set by its largest and worst rows, and it lets a row that
averages many keys lose a tile of them unnoticed. So a strict check also holds each row to what
rounding can explain in that row, given fp32 logits and probabilities in the problem's type.
"""

import math
from itertools import groupby

import torch

from tilewright.testing.memory import bits
from tilewright.testing.oracle import Sample, by_head, head_scales, solve
from tilewright.testing.problem import Problem, is_fp8

_FP8_QUERY_ERROR = 0.05
_FP8_WEIGHT_ERROR = 2.0**-4  # Half a step of e4m3.
_FAST_TANH_ERROR = 2.0**-10  # Twice the relative error of the GPU's tanh instruction.


class Expectation:
    """The right answer to a problem, or to a sample of it, worked out once."""

    def __init__(self, problem: Problem, sample: Sample | None = None) -> None:
        """Runs the oracle on the values that the problem's tensors hold now."""
        self._problem = problem
        requests = problem.requests()
        self._used = (
            slice(requests[0].q_start, requests[-1].q_start + requests[-1].q_len)
            if requests
            else slice(0, 0)
        )
        has_rows = problem.heads > 0 and any(request.q_len for request in requests)
        self._answer = solve(problem, sample or Sample()) if has_rows else None

    @torch.no_grad()
    def fault(
        self, out: torch.Tensor, lse: torch.Tensor | None = None, *, strict: bool = True
    ) -> str | None:
        """What is wrong with a result, in a few lines, or None if it is right."""
        problem = self._problem
        if out.shape != problem.out_shape:
            return f"out has shape {tuple(out.shape)}, not {problem.out_shape}"
        if out.dtype != problem.compute_dtype and not is_fp8(out.dtype):
            return f"out is {out.dtype}, not {problem.compute_dtype}"
        faults = [self._padding_fault("out", out, 0.0), self._out_fault(out, strict=strict)]
        if lse is not None:
            shape = problem.q.shape[:3] if problem.kind == "dense" else problem.q.shape[1::-1]
            if lse.shape != shape or lse.dtype != torch.float32:
                return f"lse is {lse.dtype} {tuple(lse.shape)}, not torch.float32 {tuple(shape)}"
            like_out = (lse if problem.kind == "dense" else lse.T)[..., None]
            faults += [self._padding_fault("lse", like_out, -math.inf), self._lse_fault(like_out)]
        return "\n".join(fault for fault in faults if fault) or None

    def _padding_fault(self, name: str, tensor: torch.Tensor, value: float) -> str | None:
        if self._problem.kind == "dense" or self._used == slice(0, len(tensor)):
            return None
        wrong = (tensor.float() != value).flatten(1).any(dim=1)
        wrong[self._used] = False
        if not wrong.any():
            return None
        return f"{name}: padding rows {as_ranges(wrong.nonzero())} do not hold {value}"

    def _out_fault(self, out: torch.Tensor, *, strict: bool) -> str | None:
        if self._answer is None:
            return None
        problem, rows = self._problem, self._answer.rows
        kv_heads = self._answer.heads // (problem.heads // problem.kv_heads)
        scale = head_scales(problem, "out_scale")[self._answer.request[:, None], kv_heads, None]
        stored = torch.finfo(out.dtype)
        exact = (rows.exact / scale).clamp(stored.min, stored.max)
        plain = bits((rows.plain / scale).clamp(stored.min, stored.max).float().to(out.dtype))
        got = self._gather(out)
        if not is_fp8(out.dtype):  # Only fp8 saturates. The other types overflow to infinity.
            got = torch.where(exact.abs() == stored.max, got.clamp(stored.min, stored.max), got)
        peak = exact.abs().amax(dim=-1, keepdim=True)

        # Rounding the probabilities adds independent errors, which grow as their L2 norm. The
        # logits' own error moves each probability by as much, relative to its size.
        spread = 2 * self._weight_error() * rows.weight_norm + 2 * self._logit_error()
        row_bound = (spread * rows.value_peak)[..., None] / scale.abs() + 1e-6
        row_bound += (2 * self._weight_error() + stored.eps) * peak + stored.eps * stored.tiny
        row_bound.masked_fill_(rows.lse.isneginf()[..., None], 0)

        if is_fp8(problem.q.dtype):
            allowed = _FP8_QUERY_ERROR * exact.norm()
            if is_fp8(out.dtype):
                allowed += (exact.float().to(out.dtype).double() - exact).norm()
            if not (got - exact).norm() <= allowed:
                error = float((got - exact).norm() / exact.norm())
                places = self._compare("out", got, exact, row_bound) or "no row stands out"
                return f"out: the relative L2 error is {error:.1%}; {places}"
            return self._compare("out (row bound)", got, exact, row_bound) if strict else None

        plain_error = (plain.view(out.dtype).double() - exact).abs().max()
        rule = 2 * plain_error + 2 * stored.eps * peak.max() + 1e-6
        rule = rule + (2 * self._query_error() * rows.value_peak)[..., None] / scale.abs()
        if not self._compare("out", got, exact, row_bound.minimum(rule) if strict else rule):
            return None
        return self._compare("out", got, exact, rule) or self._compare(
            "out (meets the rule, but not the row bound)", got, exact, row_bound
        )

    def _lse_fault(self, lse: torch.Tensor) -> str | None:
        if self._answer is None:
            return None
        # A kernel may sum the probabilities after rounding them.
        bound = self._logit_error() + self._weight_error()
        exact = self._answer.rows.lse.float().double()
        return self._compare("lse", self._gather(lse), exact[..., None], bound[..., None])

    def _weight_error(self) -> float:
        dtype = self._problem.q.dtype
        return _FP8_WEIGHT_ERROR if is_fp8(dtype) else torch.finfo(dtype).eps

    def _logit_error(self) -> torch.Tensor:
        assert self._answer is not None
        rows = self._answer.rows
        size = rows.product_bound + rows.lse.abs().nan_to_num(posinf=0) + 20
        error = 4 * torch.finfo(torch.float32).eps * size
        if self._problem.options.get("softcap") and self._problem.q.dtype != torch.float32:
            error += _FAST_TANH_ERROR * rows.logit_peak
        return error + self._query_error()

    def _query_error(self) -> torch.Tensor | float:
        """How far each row's logits may move, if the kernel works out q for itself."""
        return 0.0

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._answer is not None
        answer = self._answer
        batch = answer.request[:, None] if self._problem.kind == "dense" else 0
        stored = bits(by_head(tensor.detach(), self._problem))
        return stored[batch, answer.heads, answer.row[:, None]].view(tensor.dtype).double()

    def _compare(
        self, name: str, got: torch.Tensor, exact: torch.Tensor, bound: torch.Tensor
    ) -> str | None:
        assert self._answer is not None
        answer = self._answer
        error = (got - exact).abs()
        wrong = ~((error <= bound) | (got == exact))  # Written so that NaN is wrong.
        if not wrong.any():
            return None
        worst = int(error.nan_to_num(nan=math.inf).masked_fill(~wrong, -1).argmax())
        row, place = divmod(worst, wrong[0].numel())
        head, column = divmod(place, wrong.shape[2])
        rows, at = wrong.any(dim=2).any(dim=1), (row, head, column)
        return (
            f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong ({int(got.isnan().sum())} NaN,"
            f" {int((wrong & (got == 0)).sum())} zero)"
            f" in requests {as_ranges(answer.request[rows])};"
            f" heads {as_ranges(answer.heads[wrong.any(dim=2).any(dim=0)])};"
            f" rows {as_ranges(answer.query[rows])};"
            f" columns {as_ranges(wrong.any(dim=1).any(dim=0).nonzero())}\n"
            f"  worst at request {int(answer.request[row])} head {int(answer.heads[head])}"
            f" row {int(answer.query[row])} column {column}: {float(got[at]):.6g},"
            f" not {float(exact[at]):.6g} +- {float(bound.expand_as(got)[at]):.2g}"
        )


def as_ranges(indices: torch.Tensor, most: int = 6) -> str:
    """Indices as ranges, such as "0-63,128"."""
    ordered = sorted(set(indices.flatten().tolist()))
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(texts) > most:
        return f"{','.join(texts[: most - 1])},...,{texts[-1]} ({len(ordered)} in all)"
    return ",".join(texts)
