"""What the tests of `gemm`, `grouped_gemm` and `moe` share: types, layouts and the check."""

from itertools import cycle

import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, normal
from harness import REFERENCE_WORK, each_operator

from tilewright.testing import Operands
from tilewright.testing.memory import bits, guarded, poisoned
from tilewright.testing.trials import exact_fault, product_trial

INT8, INT32 = torch.int8, torch.int32
TYPES = {
    "bf16": {"dtype": BF16},
    "fp16": {"dtype": FP16},
    "fp32": {"dtype": FP32},
    "e4m3": {"dtype": E4M3},
    "e5m2": {"dtype": E5M2},
    "e4m3-e5m2": {"dtype": E4M3, "b_dtype": E5M2},
    "e5m2-e4m3": {"dtype": E5M2, "b_dtype": E4M3},
    "e4m3-lines": {"dtype": E4M3, "scales": ("line", "line")},
    "e4m3-blocks": {"dtype": E4M3, "scales": ("block", "block")},
    "int8": {"dtype": INT8},
}
# One for each main loop of the fast kernels.
MAIN_TYPES = ["bf16", "e4m3-blocks"]
# By the dimension that is contiguous in a, and in b. Any size is aligned in these.
LAYOUTS = {
    "kk": ("pitched", "pitched_columns"),
    "kn": ("pitched", "pitched"),
    "mk": ("pitched_columns", "pitched_columns"),
    "mn": ("pitched_columns", "pitched"),
}


def operands(device, types="bf16", layouts="kk", **fields):
    layouts = LAYOUTS.get(layouts, layouts)
    return Operands(**{"device": device, "layouts": layouts} | TYPES[types] | fields)


def term(problem, shape, dtype=FP32, layout="contiguous", seed=1):
    """A random bias or c."""
    values = normal(shape, problem.arguments[0].device, seed=seed)
    return guarded((values * 1000 if dtype == INT32 else values).to(dtype), layout)


def with_norm(problem, dtype=None, **options):
    """Whatever the offset, the factors lie around 1. By default they have the input's type."""
    x = problem.arguments[0]
    factors = normal(x.shape[-1:], x.device, seed=3) / 4 + 1
    weight = (factors - options.get("norm_offset", 0)).to(dtype or x.dtype)
    return problem.with_options(norm_weight=guarded(weight), **options)


def fill(tensor, values):
    """Works in fp8 too. The values are a number, or a tensor that broadcasts."""
    bits(tensor).copy_(bits(torch.as_tensor(values).to(tensor.device).to(tensor.dtype)))


def with_scales_in(problem, *dtypes):
    """The scales, rounded to one type or each to its own."""
    names = [name for name in problem.options if name.endswith("_scale")]
    pairs = zip(names, cycle(dtypes))
    return problem.with_options(**{k: guarded(problem.options[k].to(dtype)) for k, dtype in pairs})


def destination(problem, layout="pitched"):
    device = problem.arguments[0].device
    return layout and poisoned(problem.out_shape, problem.out_dtype, device, layout)


def operators_of(problem, **options):
    """The operators that a call can choose, and the reference where it is quick enough."""
    names = problem.operators(**options)
    if problem.arguments[0].is_cpu and problem.multiplications <= REFERENCE_WORK / 8:
        names += problem.operators(backend="reference", **options)
    return names


def verify(problem, *, out_layout="pitched", known=None):
    """Checks every operator in poisoned memory, against fp64 or against `known` values.

    With no `out_layout`, the call allocates its output.
    """
    judge = None if known is None else lambda out: exact_fault(out, known)
    trial = product_trial(problem, out_layout, judge)
    each_operator(operators_of(problem, **trial.new_outputs()), trial, trial.fault)
