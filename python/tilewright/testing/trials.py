"""Any call with its right answer, ready to be run on any operator in poisoned memory."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.accuracy import Expectation, as_ranges
from tilewright.testing.invocation import Invocation, PlainCall
from tilewright.testing.memory import bits, guards_intact, poisoned, poisoned_allocations
from tilewright.testing.oracle import Sample
from tilewright.testing.problem import Problem, is_fp8
from tilewright.testing.product_accuracy import ProductExpectation
from tilewright.testing.product_oracle import could_round_to, quantized
from tilewright.testing.products import SCALE_BLOCK, AnyProduct, Product
from tilewright.testing.route import RouteExpectation

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Trial:
    """A problem, a judge of its results, and a source of poisoned tensors for it to write."""

    problem: Invocation
    judge: Callable[..., str | None]
    new_outputs: Callable[[], Outputs] = dict  # By keyword. With none, the call allocates.

    def operators(self, **options: object) -> list[str]:
        """The names of those that support the call, fastest first."""
        return self.problem.operators(**self.new_outputs(), **options)

    def run(self, backend: str | None, outputs: Outputs) -> tuple[Tensor, ...]:
        """All that the call returns, or else all that it wrote. It does not wait for the device."""
        result = self.problem.run(backend=backend, **outputs)
        if result is None:
            return tuple(outputs.values())
        return result if isinstance(result, tuple) else (result,)

    def fault(self, backend: str | None = None) -> str | None:
        """What is wrong with one run, or None."""
        outputs = self.new_outputs()
        with poisoned_allocations():
            results = self.run(backend, outputs)
        if stray := stray_writes(outputs):
            return f"{stray}; {self.judge(*results)}"
        if "out" in outputs and results[0].data_ptr() != outputs["out"].data_ptr():
            return "returned another tensor than out"
        return self.judge(*results)

    def __str__(self) -> str:
        """One line that holds what is needed to understand a failure."""
        return str(self.problem.with_options(**self.new_outputs()))


def stray_writes(outputs: Outputs) -> str | None:
    """A fault if the poison around these tensors, which may share memory, has been touched."""
    by_memory = defaultdict(list)
    for tensor in outputs.values():
        by_memory[tensor.untyped_storage().data_ptr()].append(tensor)
    if all(guards_intact(*views) for views in by_memory.values()):
        return None
    return f"wrote outside of {' or '.join(outputs)}"


def _new_out(
    problem: Problem | AnyProduct, dtype: torch.dtype, layout: str | None
) -> Callable[[], Outputs]:
    if layout is None:
        return dict
    return lambda: {"out": poisoned(problem.out_shape, dtype, problem.arguments[0].device, layout)}


def attention_trial(
    problem: Problem,
    out_layout: str | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    lse: bool = True,
    sample: Sample | None = None,
) -> Trial:
    """With no `out_layout`, the call allocates its output."""
    new_out = _new_out(problem, out_dtype or problem.compute_dtype, out_layout)
    return Trial(problem.with_options(return_lse=lse), Expectation(problem, sample).fault, new_out)


def product_trial(
    problem: AnyProduct,
    out_layout: str | None = None,
    judge: Callable[[Tensor], str | None] | None = None,
) -> Trial:
    """By default, the judge holds every row to fp64."""
    new_out = _new_out(problem, problem.out_dtype, out_layout)
    return Trial(problem, judge or ProductExpectation(problem).fault, new_out)


def exact_fault(out: Tensor, wanted: Tensor | float) -> str | None:
    """Where a matrix differs from values that are known exactly."""
    wrong = out != wanted
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    value = torch.as_tensor(wanted).expand(out.shape)[row, column]
    return (
        f"{int(wrong.sum())} of {wrong.numel()} wrong in rows {as_ranges(wrong.any(1).nonzero())};"
        f" columns {as_ranges(wrong.any(0).nonzero())};"
        f" first {float(out[row, column])}, not {float(value)}"
    )


def _same_values(wanted: Outputs, *results: Tensor) -> str | None:
    for (name, right), got in zip(wanted.items(), results, strict=True):
        if (got.shape, got.dtype) != (right.shape, right.dtype):
            return f"{name} is {got.dtype} {got.shape}, not {right.dtype} {right.shape}"
        if got.is_floating_point():
            pair = [tensor.float().nan_to_num(nan=-1e30) for tensor in (got, right)]
        else:
            pair = [got, right]
        if fault := exact_fault(*(tensor.flatten(0, -2) for tensor in pair)):
            return f"{name}: {fault}"
    return None


def quantize_trial(
    x: Tensor,
    block: tuple[int, int],
    dtype: torch.dtype,
    norm_weight: Tensor | None = None,
    norm_offset: float = 0.0,
) -> Trial:
    """The values and the scales must be exactly the oracle's, after any `rms_norm`."""
    options: dict[str, Any] = {"block": block, "dtype": dtype}
    inputs = [x]
    if norm_weight is not None:
        options |= {"norm_weight": norm_weight, "norm_offset": norm_offset}
        # The reference's norm is in fp64, so a few of its values round the other way.
        inputs = [
            tilewright.rms_norm(x, norm_weight, weight_offset=norm_offset, backend=backend)
            for backend in ([None, "reference"] if x.is_cpu else [None])
        ]
    wanted = [
        dict(zip(("values", "scale"), quantized(rows, block, dtype), strict=True))
        for rows in inputs
    ]

    def judge(*results: Tensor) -> str | None:
        faults = [_same_values(each, *results) for each in wanted]
        return faults[0] if all(faults) else None

    return Trial(PlainCall(tilewright.quantize, (x,), options), judge)


def gemm_quantize_trial(product: Product) -> Trial:
    """The results must be exactly the oracle's rounding of what some `gemm` operator gives.

    An operator that splits K as no other does may settle a tie the other way.
    """
    dtype = torch.bfloat16 if product.a.itemsize == 1 else product.a.dtype
    product = product.with_options(out_dtype=dtype)
    names = product.operators() + ["reference"] * product.a.is_cpu

    @functools.cache
    def wanted(name: str) -> Outputs:
        rounded = quantized(product.run(backend=name), (1, SCALE_BLOCK), torch.float8_e4m3fn)
        return dict(zip(("values", "scale"), rounded, strict=True))

    def judge(*results: Tensor) -> str | None:
        if any(_same_values(wanted(name), *results) is None for name in names):
            return None
        sums = product.with_options(out_dtype=torch.float32).run()
        if could_round_to(sums, dtype, *results):
            return None
        return _same_values(wanted(names[0]), *results)

    options = {name: value for name, value in product.options.items() if name != "out_dtype"}
    return Trial(PlainCall(tilewright.gemm_quantize, product.arguments, options), judge)


def route_trial(logits: Tensor, top_k: int, **options: Any) -> Trial:
    """The call allocates both outputs."""
    problem = PlainCall(tilewright.route, (logits,), {"top_k": top_k, **options})
    return Trial(problem, RouteExpectation(logits, top_k, **options).fault)


def _stored(cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | float | None) -> Tensor:
    """The bits that a cache of poison must hold after the write."""
    scale = torch.as_tensor(1.0 if scale is None else scale, device=cache.device).reshape(-1, 1)
    values = values.float() / scale
    if is_fp8(cache.dtype):
        values = values.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
    result = torch.full_like(bits(cache), -1, memory_format=torch.contiguous_format)
    kept = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    result.flatten(0, 1)[slots[kept].long()] = bits(values.to(cache.dtype))[kept]
    return result


def cache_write_trial(
    k: Tensor, v: Tensor, slots: Tensor, caches: tuple[Tensor, Tensor], **scales: Any
) -> Trial:
    """Every run starts by poisoning the caches, and must then change only its slots."""
    outputs = {"k_cache": caches[0], "v_cache": caches[1]}
    wanted = {
        f"{name}_cache": _stored(cache, values, slots, scales.get(f"{name}_scale"))
        for name, cache, values in zip("kv", caches, (k, v), strict=True)
    }

    def new_outputs() -> Outputs:
        for cache in caches:
            bits(cache).fill_(-1)
        return outputs

    problem = PlainCall(tilewright.write_kv_cache, (k, v), {"slots": slots, **scales})
    return Trial(problem, lambda *got: _same_values(wanted, *map(bits, got)), new_outputs)


def merge_trial(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Trial:
    """The result must be fp64's, rounded once."""
    lses = torch.stack([lse_a, lse_b]).double()
    weights = lses.softmax(0).nan_to_num(0)
    weights = (weights if out_a.dim() == 4 else weights.mT)[..., None]
    exact = (weights * torch.stack([out_a, out_b])).masked_fill(weights == 0, 0).sum(0)
    exact_lse = lses.logsumexp(0)

    def judge(out: Tensor, lse: Tensor) -> str | None:
        if (out.shape, out.dtype, lse.shape) != (exact.shape, out_a.dtype, exact_lse.shape):
            return f"gave {out.dtype} {out.shape} and {lse.shape}"
        right = out.double().isclose(exact, rtol=torch.finfo(out.dtype).eps, atol=3e-6)
        right_lse = lse.double().isclose(exact_lse, rtol=1e-6, atol=2e-6)
        if right.all() and right_lse.all():
            return None
        places = [(~mask).nonzero()[:3].tolist() for mask in (right, right_lse)]
        return f"out is wrong at {places[0]}, lse at {places[1]}"

    return Trial(PlainCall(tilewright.merge_attention, (out_a, lse_a, out_b, lse_b)), judge)
