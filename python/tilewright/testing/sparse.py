"""The right answers to `sparse_attention`, `write_sparse_cache` and `index_top_k`, in fp64."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.invocation import PlainCall
from tilewright.testing.memory import bits, poisoned
from tilewright.testing.sparse_caches import decode, encode, token_bytes
from tilewright.testing.trials import Outputs, Trial

_FP8_SUM_EPS = 2**-14
_FP32_EPS = torch.finfo(torch.float32).eps


def _listed(
    cache: Tensor, layout: str | None, indices: Tensor, lengths: Tensor | None, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """Each query's keys [T, k, D], with zeros for none, and which of them exist."""
    slots = indices[queries]
    exists = slots >= 0
    if lengths is not None:
        exists &= torch.arange(slots.shape[1], device=slots.device) < lengths[queries, None]
    found = decode(cache, layout, slots[exists])
    keys = found.new_zeros(*slots.shape, found.shape[-1])
    keys[exists] = found
    return keys, exists


class SparseExpectation:
    """Takes `sparse_attention`'s arguments, and judges all queries or those in `sample`.

    Each value is held to what rounding can explain in it, given fp32 logits, and keys and
    probabilities in q's type.
    """

    def __init__(
        self,
        q: Tensor,
        cache: Tensor,
        indices: Tensor,
        *,
        sample: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        value_dim = options.get("value_dim") or min(q.shape[2], 512)
        self._shape, self._dtype = (*q.shape[:2], value_dim), q.dtype
        chosen = range(len(q)) if sample is None else sample
        self._queries = torch.tensor(chosen, dtype=torch.int64, device=q.device)
        lists = [(cache, indices, options.get("lengths"))]
        if options.get("extra_cache") is not None:
            extra = (options["extra_cache"], options["extra_indices"], options.get("extra_lengths"))
            lists.append(extra)
        parts = [_listed(c, options.get("layout"), i, n, self._queries) for c, i, n in lists]
        keys, exists = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))

        scale = options.get("scale")
        rows = q[self._queries].double() * (q.shape[2] ** -0.5 if scale is None else scale)
        logits = (rows @ keys.mT).where(exists[:, None], -math.inf)
        sinks = options.get("sinks")
        sinks = rows.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks.double()
        self.max_logits = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(dim=2)
        self.lse = torch.logaddexp(logits.logsumexp(dim=2), sinks)
        weights = (logits - self.lse.nan_to_num(math.nan, math.inf, 0)[..., None]).exp()
        values = keys[..., :value_dim]
        self.out = weights @ values

        rounding = keys.to(q.dtype).double() - keys
        shifts = (rows @ rounding.mT).abs() + 4 * _FP32_EPS * (rows.abs() @ keys.abs().mT)
        shift = torch.nn.functional.pad(shifts, (0, 1)).amax(dim=2)
        self._lse_bound = shift + 4 * _FP32_EPS * (self.lse.abs().nan_to_num(posinf=0) + 20)
        limits = torch.finfo(q.dtype)
        errors = weights * (limits.eps + 2 * self._lse_bound[..., None]) + limits.tiny * limits.eps
        self._bound = errors @ values.abs() + limits.eps * (self.out.abs() + limits.tiny)

    def fault(
        self, out: Tensor, lse: Tensor | None = None, max_logits: Tensor | None = None
    ) -> str | None:
        """Where the oracle has NaN, so must the result."""
        if (out.shape, out.dtype) != (self._shape, self._dtype):
            return f"out is {out.dtype} {list(out.shape)}"
        return (
            self._compare("out", out[self._queries], self.out, self._bound)
            or self._row_fault("lse", lse, self.lse)
            or self._row_fault("max_logits", max_logits, self.max_logits)
        )

    def _row_fault(self, name: str, got: Tensor | None, exact: Tensor) -> str | None:
        if got is None:
            return None
        if (got.shape, got.dtype) != (self._shape[1::-1], torch.float32):
            return f"{name} is {got.dtype} {list(got.shape)}"
        parts = (got.T[self._queries], exact, self._lse_bound)
        return self._compare(name, *(part[..., None] for part in parts))

    def _compare(self, name: str, got: Tensor, exact: Tensor, bound: Tensor) -> str | None:
        right = ((got - exact).abs() <= bound) | (got == exact) | (got.isnan() & exact.isnan())
        if right.all():
            return None
        wrong = (~right).nonzero()
        first = tuple(wrong[0].tolist())
        return (
            f"{name}: {len(wrong)} of {right.numel()} wrong ({int(got.isnan().sum())} NaN) in"
            f" queries {as_ranges(self._queries[wrong[:, 0]])}; heads {as_ranges(wrong[:, 1])};"
            f" columns {as_ranges(wrong[:, 2])}; first {float(got[first]):.6g},"
            f" not {float(exact[first]):.6g} +- {float(bound[first]):.2g}"
        )


def sparse_trial(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    out_layout: str = "contiguous",
    sample: Sequence[int] | None = None,
    **options: Any,
) -> Trial:
    """The call also returns its LSE."""
    expectation = SparseExpectation(q, cache, indices, sample=sample, **options)
    shape = (*q.shape[:2], expectation.out.shape[2])
    call = PlainCall(tilewright.sparse_attention, (q, cache, indices), options)
    return Trial(
        call.with_options(return_lse=True),
        expectation.fault,
        lambda: {"out": poisoned(shape, q.dtype, q.device, out_layout)},
    )


def _stored(kv: Tensor, cache: Tensor, slots: Tensor, layout: str | None) -> Tensor:
    """What a cache of poison must hold after the write."""
    result = torch.full_like(bits(cache), -1, memory_format=torch.contiguous_format)
    result = result.view(cache.dtype)
    kept = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    places = (slots[kept].long() // cache.shape[1], slots[kept].long() % cache.shape[1])
    if layout is None:
        values = kv[kept].float()
        if cache.itemsize == 1:
            values = values.clamp(-448, 448)
        bits(result)[:, :, 0][places] = bits(values.to(cache.dtype))
        return result
    alone = token_bytes(encode(kv[kept, None], layout), layout)
    for part, new in zip(token_bytes(result, layout), alone, strict=True):
        part[places] = new[:, 0]
    return result


def sparse_write_trial(kv: Tensor, cache: Tensor, slots: Tensor, layout: str | None) -> Trial:
    """Every run starts by poisoning the cache, and must then store exactly the oracle's bytes."""
    wanted = bits(_stored(kv, cache, slots, layout))

    def new_outputs() -> Outputs:
        bits(cache).fill_(-1)
        return {"cache": cache}

    def judge(got: Tensor) -> str | None:
        wrong = (bits(got) != wanted).nonzero()
        pages, rows, columns = (as_ranges(wrong[:, axis]) for axis in (0, 1, 3))
        return f"wrong in pages {pages}; rows {rows}; columns {columns}" if len(wrong) else None

    call = PlainCall(tilewright.write_sparse_cache, (kv,), {"slots": slots, "layout": layout})
    return Trial(call, judge, new_outputs)


class IndexExpectation:
    """Takes `index_top_k`'s arguments, and judges all queries or those in `sample`.

    A choice may differ from fp64's only among keys that fp32 cannot order, and never in a tie.
    With `fast_accum` and an e4m3 q, it is those that 14 bits cannot order.
    """

    def __init__(
        self,
        q: Tensor,
        k_cache: Tensor,
        weights: Tensor,
        cu_seqlens_q: Tensor,
        visible: Tensor,
        block_table: Tensor,
        top_k: int,
        *,
        layout: str | None = None,
        fast_accum: bool = False,
        sample: Sequence[int] | None = None,
    ) -> None:
        self._shape = (len(q), top_k)
        blur = _FP8_SUM_EPS if fast_accum and q.dtype.itemsize == 1 else 4 * _FP32_EPS
        chosen = range(len(q)) if sample is None else sample
        none = weights.new_zeros(0, dtype=torch.float64)
        self._scores = dict.fromkeys(chosen, (none, none))
        starts, counts, page_size = cu_seqlens_q.tolist(), visible.tolist(), k_cache.shape[1]
        for request, pages in enumerate(block_table):
            queries = [t for t in chosen if starts[request] <= t < starts[request + 1]]
            if not queries:
                continue
            seen = torch.arange(max(counts[t] for t in queries), device=q.device)
            keys = decode(k_cache, layout, pages[seen // page_size] * page_size + seen % page_size)
            for t in queries:
                own, heads, factors = keys[: counts[t]], q[t].double(), weights[t].double()
                sizes = own.abs() @ (heads.abs().T @ factors.abs())
                scores = ((own @ heads.T).relu() * factors).sum(dim=1)
                self._scores[t] = (scores.nan_to_num(math.inf), blur * sizes.nan_to_num(0))

    def fault(self, positions: Tensor) -> str | None:
        """NaN counts as the best score."""
        if (positions.shape, positions.dtype) != (self._shape, torch.int32):
            return f"gave {positions.dtype} {list(positions.shape)}"
        faults = {t: self._row_fault(positions[t], *each) for t, each in self._scores.items()}
        wrong = [t for t, fault in faults.items() if fault]
        if not wrong:
            return None
        return f"wrong in queries {as_ranges(torch.tensor(wrong))}; the first {faults[wrong[0]]}"

    @staticmethod
    def _row_fault(row: Tensor, scores: Tensor, blur: Tensor) -> str | None:
        picks, rest = row[: len(scores)].long(), row[len(scores) :]
        inside = ((picks >= 0) & (picks < len(scores))).all() & (picks.diff() > 0).all()
        if not inside & (rest == -1).all():
            return f"does not ascend through {len(scores)} keys, then hold -1: {row[:8].tolist()}"
        if len(picks) == len(scores):
            return None
        left = torch.ones_like(scores, dtype=torch.bool).index_fill(0, picks, False)
        worst, best = (scores + blur)[picks].min(), (scores - blur)[left].max()
        if worst < best:
            return f"keeps a score of {float(worst):.7g}, and leaves one of {float(best):.7g}"
        tied = scores == scores[picks].min()
        if (tied & ~left & ((tied & left).cumsum(0) > 0)).any():
            return "gives a tie to a higher position"
        return None


def index_trial(
    *tensors: Tensor,
    top_k: int,
    layout: str | None = None,
    fast_accum: bool = False,
    out_layout: str = "contiguous",
    sample: Sequence[int] | None = None,
) -> Trial:
    """The output starts as -2, since poison would pass for -1."""
    q, k_cache, weights, starts, visible, table = tensors
    options: dict[str, Any] = {"top_k": top_k, "layout": layout, "fast_accum": fast_accum}
    expectation = IndexExpectation(
        q, k_cache, weights, starts, visible, table, **options, sample=sample
    )
    return Trial(
        PlainCall(tilewright.index_top_k, tensors, options),
        expectation.fault,
        lambda: {"out": poisoned((len(q), top_k), torch.int32, q.device, out_layout).fill_(-2)},
    )
