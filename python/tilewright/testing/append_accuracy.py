"""The right answer to a call of `append_attention`: its output, and all of its caches.

q and k are transformed in fp64 and rounded once. Where that lands so near a tie that fp32 could
round the other way, either value is right. The output is then held to attention's rule, over the
keys and values as they were stored.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tilewright.testing.accuracy import Expectation, as_ranges
from tilewright.testing.append_problem import AppendProblem
from tilewright.testing.invocation import PlainCall
from tilewright.testing.memory import bits, poisoned
from tilewright.testing.oracle import Sample, head_scales
from tilewright.testing.problem import Problem, is_fp8
from tilewright.testing.trials import Outputs, Trial

# The relative errors of fp32 arithmetic.
_NORM_ERROR = 1e-6
_ROPE_ERROR = 3e-7
_DIVISION_ERROR = 1.2e-7


def _transformed(
    problem: AppendProblem, name: str, rows: Tensor, *, strict: bool
) -> tuple[Tensor, Tensor]:
    """Rows of q, k or v in fp64, and how far from each value a kernel may be before it rounds."""
    options, source = problem.options, getattr(problem, name)
    x, error = source[rows].double(), 0.0
    if (weight := options.get(f"{name}_norm")) is not None:
        x *= (x.square().mean(dim=-1, keepdim=True) + options.get("norm_eps", 1e-6)).rsqrt()
        x *= weight.double() + options.get("norm_offset", 0.0)
        error = _NORM_ERROR if strict else torch.finfo(source.dtype).eps
    slack = error * x.abs()
    if name != "v" and options.get("cos_sin") is not None:
        angles = options["cos_sin"][options["positions"][rows].long(), None].double()
        cos, sin = angles.tensor_split(2, dim=-1)
        pairs = cos.shape[-1]
        firsts, seconds = slice(0, pairs), slice(pairs, 2 * pairs)
        if options.get("interleaved"):
            firsts, seconds = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        a, b = x[..., firsts].clone(), x[..., seconds].clone()
        for dims, left, right in ((firsts, a * cos, -b * sin), (seconds, b * cos, a * sin)):
            x[..., dims] = left + right
            slack[..., dims] = (error + _ROPE_ERROR) * (left.abs() + right.abs())
    return x, slack


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    if is_fp8(dtype):
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.float().to(dtype).double()


class _UnsureQueries(Expectation):
    """`doubt` is by token and head: how far q may be from the problem's, relative to its length."""

    def __init__(self, problem: Problem, sample: Sample | None, doubt: Tensor) -> None:
        super().__init__(problem, sample)
        self._doubt = doubt

    def _query_error(self) -> Tensor:
        assert self._answer is not None
        answer = self._answer
        return answer.rows.product_bound * self._doubt[answer.row[:, None], answer.heads]


class AppendExpectation:
    """Make it before the call. It judges the caches as they are when `fault` is asked."""

    def __init__(self, problem: AppendProblem, sample: Sample | None = None) -> None:
        """Only the output is sampled."""
        self._problem, self._sample = problem, sample
        self._inputs = {name: bits(getattr(problem, name)).clone() for name in "qkv"}
        self._before = [bits(cache).clone() for cache in problem.caches]
        self._rows, self._requests, self._slots = problem.new_tokens()
        self._latest: tuple[bool, list[Tensor], Expectation] | None = None

    def restore_caches(self) -> None:
        """To what they held before the call."""
        for cache, before in zip(self._problem.caches, self._before, strict=True):
            bits(cache).copy_(before)

    @torch.no_grad()
    def fault(self, out: Tensor, lse: Tensor | None = None, *, strict: bool = True) -> str | None:
        """What is wrong, or None. Unless `strict`, the norm may have a rounding of its own."""
        for name, before in self._inputs.items():
            if not bits(getattr(self._problem, name)).equal(before):
                return f"{name} has changed"
        for name, cache, before in zip("kv", self._problem.caches, self._before, strict=True):
            if fault := self._cache_fault(name, cache, before, strict=strict):
                return f"{name}_cache: {fault}"
        return self._attention(strict=strict).fault(out, lse, strict=strict)

    def _cache_fault(self, name: str, cache: Tensor, before: Tensor, *, strict: bool) -> str | None:
        changed = (bits(cache) != before).flatten(2).any(dim=2)
        changed[self._slots] = False
        if changed.any():
            return f"slots {as_ranges(changed.flatten().nonzero())} have changed, with no new token"

        exact, slack = _transformed(self._problem, name, self._rows, strict=strict)
        scale = head_scales(self._problem.paged, f"{name}_scale")[self._requests, :, None]
        exact = exact / scale
        slack = slack / scale.abs() + _DIVISION_ERROR * exact.abs() * (scale != 1)
        got = bits(cache)[self._slots].view(cache.dtype).double()
        low, high = (_rounded(exact + sign * slack, cache.dtype) for sign in (-1, 1))
        wrong = ~((low <= got) & (got <= high))
        if not wrong.any():
            return None
        return (
            f"{int(wrong.sum())} of {wrong.numel()} new values wrong ({int(got.isnan().sum())} NaN)"
            f" in tokens {as_ranges(self._rows[wrong.any(dim=2).any(dim=1)])};"
            f" heads {as_ranges(wrong.any(dim=2).any(dim=0).nonzero())};"
            f" columns {as_ranges(wrong.any(dim=1).any(dim=0).nonzero())};"
            f" first {float(got[wrong][0]):.8g}, not {float(exact[wrong][0]):.8g}"
        )

    def _attention(self, *, strict: bool) -> Expectation:
        """Operators mostly store the same bits, and then share an answer."""
        problem = self._problem
        stored = [bits(cache)[self._slots] for cache in problem.caches]
        if self._latest is not None:
            was_strict, had_stored, expectation = self._latest
            if was_strict == strict and all(map(torch.equal, stored, had_stored)):
                return expectation

        exact, slack = _transformed(problem, "q", self._rows, strict=strict)
        low, nearest, high = (_rounded(exact + s * slack, problem.q.dtype) for s in (-1, 0, 1))
        q, doubt = problem.q.new_zeros(problem.q.shape), exact.new_zeros(problem.q.shape[:2])
        q[self._rows] = nearest.to(q.dtype)
        distance = torch.maximum(high - nearest, nearest - low).norm(dim=-1)
        doubt[self._rows] = (distance / nearest.norm(dim=-1)).nan_to_num(0, 0)
        expectation = _UnsureQueries(replace(problem.paged, q=q), self._sample, doubt)
        self._latest = strict, stored, expectation
        return expectation


def append_trial(
    problem: AppendProblem,
    out_layout: str | None = "contiguous",
    *,
    lse: bool = True,
    sample: Sample | None = None,
) -> Trial:
    """Each run starts from the caches as they are now. With no layout, it allocates `out`."""
    expectation = AppendExpectation(problem, sample)

    def new_outputs() -> Outputs:
        expectation.restore_caches()
        outputs = {"k_cache": problem.caches[0], "v_cache": problem.caches[1]}
        if out_layout is not None:
            q = problem.q
            outputs["out"] = poisoned(problem.paged.out_shape, q.dtype, q.device, out_layout)
        return outputs

    indices = dict(zip(("cu_seqlens_q", "kv_lens", "block_table"), problem.indices, strict=True))
    options = indices | problem.options | {"return_lse": lse}
    call = PlainCall(problem.call, problem.arguments[:3], options)
    return Trial(call, expectation.fault, new_outputs)
