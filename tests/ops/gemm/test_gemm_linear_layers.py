"""The GEMMs of a decoding step: a few rows against `w.T`, and what is fused around them."""

from dataclasses import replace
from itertools import accumulate, pairwise, product

import pytest
import torch
from cases import label, normal, sized
from harness import each_operator, record
from late_inputs import check_with_late
from not_finite import INF, NAN, check_rows
from product_cases import fill, operands, term, with_norm

import tilewright as tw
from tilewright.testing import ProductExpectation, gemm_problem
from tilewright.testing.memory import poisoned
from tilewright.testing.trials import product_trial

each_type = pytest.mark.parametrize("types", ["bf16", "fp16"])

# (the output's width, K). A CPU takes those that are small enough.
SIZES = [(8, 8), (24, 4096), (72, 200), (130, 72), (272, 1000), (1000, 24), (1048, 2056)]
SIZES += [(2048, 4096), (4104, 520), (7000, 3080)]
MIXES = [
    tuple(filter(None, parts))
    for parts in product(["", "norm"], ["", "bias"], ["", "c", "c is out", "gate"], ["", "silu"])
]
FULLEST = [("norm", "bias", "gate", "silu"), ("bias", "c is out")]


def heights(device):
    return sized(device, cpu=[1, 9, 33], gpu=[1, 2, 7, 8, 9, 16, 17, 32, 33, 64])


def layer(device, types, rows, n, k, mix=()):
    n *= 2 if "gate" in mix else 1
    problem = gemm_problem(rows, n, k, operands(device, types, ("contiguous", "column_major")))
    dtype = problem.a.dtype
    choices = {
        "bias": {"bias": term(problem, [n], dtype)},
        "c": {"c": term(problem, (rows, n), dtype, seed=2)},
        "gate": {"gated": True},
        "silu": {"activation": "silu"},
    }
    for part in mix:
        problem = problem.with_options(**choices.get(part.removesuffix(" is out"), {}))
    if "norm" not in mix:
        return problem
    problem.a.mul_(normal((rows, 1), device, seed=4).exp2())
    return with_norm(problem, norm_eps=1e-5, norm_offset=float("bias" in mix))


def verify_each_height(problem, expectation, *, in_place=False):
    """Each height takes its own rows of the problem, and is judged among those of the others.

    The rule compares two largest errors, which says little about one short row.
    """
    whole = problem.run()
    assert expectation.fault(whole) is None
    for start, stop in pairwise([0, *accumulate(heights(whole.device))]):
        verify_rows(problem, slice(start, stop), whole, expectation, in_place)


def verify_rows(problem, rows, whole, expectation, in_place):
    part = replace(problem, a=problem.a[rows])
    if "c" in problem.options:
        part = part.with_options(c=problem.options["c"][rows])

    def judge(out):
        return expectation.fault(whole.slice_scatter(out, 0, rows.start, rows.stop))

    def c_and_out():
        out = poisoned(part.out_shape, part.out_dtype, whole.device).copy_(part.options["c"])
        return {"c": out, "out": out}

    trial = product_trial(part, "contiguous", judge)
    if in_place:
        trial = replace(trial, new_outputs=c_and_out)
    each_operator(trial.operators(), trial, trial.fault)


def verify_layer(device, types, sizes, mix):
    problem = layer(device, types, sum(heights(device)), *sizes, mix)
    verify_each_height(problem, ProductExpectation(problem), in_place="c is out" in mix)


def sizes_for(device):
    return [(n, k) for n, k in SIZES if n * k < sized(device, cpu=1e5, gpu=INF)]


@each_type
@pytest.mark.parametrize("mix", MIXES, ids="+".join)
def test_every_mix(device, types, mix):
    sizes = sizes_for(device)
    turn = MIXES.index(mix) * 3 + (types == "fp16")
    verify_layer(device, types, sizes[turn % len(sizes)], mix)


@each_type
@pytest.mark.parametrize("mix", FULLEST, ids="+".join)
@pytest.mark.parametrize("sizes", SIZES, ids=label)
def test_every_size(device, types, mix, sizes):
    if sizes not in sizes_for(device):
        sizes = tuple(size // 16 * 2 + 2 for size in sizes)
    verify_layer(device, types, sizes, mix)


@each_type
@pytest.mark.parametrize("k", [8, 200, 2056])
def test_a_norm_that_needs_no_rounding_loses_no_term(device, types, k):
    """Rows of one magnitude normalise exactly if it and the weights are powers of two, whichever
    operand a kernel multiplies by them. So the strict bound applies."""
    plain = layer(device, types, sum(heights(device)), 136, k)
    signs = torch.where(plain.a < 0, -1, 1).to(plain.a.dtype)
    weight = normal((k,), device, seed=1).round().exp2().to(signs.dtype)
    sizes = normal((len(signs), 1), device).round().exp2().to(signs.dtype)
    problem = replace(plain, a=signs * sizes, options={"norm_weight": weight, "norm_eps": 0.0})
    verify_each_height(problem, ProductExpectation(replace(plain, a=signs * weight)))


@each_type
@pytest.mark.parametrize(("size", "weight"), [(2.0**13, 8.0), (2.0**-14, 2.0**-7), (0.0, 1.0)])
def test_a_norm_takes_rows_of_any_size(device, types, size, weight):
    """x times the weight may leave fp16's range, though the normalised row does not."""
    problem = with_norm(layer(device, types, sum(heights(device)), 136, 256), norm_eps=1e-12)
    problem.a.clamp_(-4, 4).mul_(size)
    problem.options["norm_weight"].mul_(weight)
    verify_each_height(problem, ProductExpectation(problem))


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("mix", [(), ("norm",), ("gate",), FULLEST[0]], ids="+".join)
@pytest.mark.parametrize("rows", [2, 9, 33])
def test_a_row_that_is_not_finite_shows_and_spares_the_others(device, rows, mix, value):
    problem = layer(device, "bf16" if rows == 9 else "fp16", rows, 136, 520, mix)
    check_rows(problem, lambda: fill(problem.a[rows - 1, 515], value), rows - 1)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("writer", ["torch", "gemm", "rms_norm"])
def test_weights_that_the_kernel_before_has_only_just_written(device, writer, graph):
    n, k = sized(device, cpu=(64, 64), gpu=(1024, 1024))
    problem = layer(device, "bf16", 4, n, k, ("norm",))
    weights, true = problem.b.T, problem.b.T.clone()
    identity = torch.eye(k, dtype=true.dtype, device=device)
    write = {
        "torch": lambda: weights.copy_(true),
        "gemm": lambda: tw.gemm(true, identity, out=weights),
        "rms_norm": lambda: tw.rms_norm(true, identity[0] * 0 + k**-0.5, out=weights),
    }[writer]
    write()
    problems = [problem, replace(problem, options={})]
    expectations = [ProductExpectation(each) for each in problems]

    def check(name):
        def back_to_back():
            for each in problems * 2:
                weights.fill_(NAN)
                write()
                yield each.run(backend=name)

        outs = record(lambda: [*back_to_back()], device)() if graph else [*back_to_back()]
        faults = map(ProductExpectation.fault, expectations * 2, outs)
        return next(filter(None, faults), None)

    names = [name for name in problem.operators() if name in problems[1].operators()]
    each_operator([None, *names], problem, check)


@pytest.mark.gpu
@pytest.mark.parametrize("which", ["a", "b", "norm_weight", "bias", "c"])
@pytest.mark.parametrize("rows", [1, 17])
def test_a_layer_goes_by_its_final_inputs(rows, which):
    problem = layer(torch.device("cuda"), "fp16", rows, 256, 256, ("norm", "bias", "c"))
    tensor = ({"a": problem.a, "b": problem.b} | problem.options)[which]
    start = tensor.as_strided([256], [1]).view(torch.int32)
    check_with_late(problem, start, ProductExpectation(problem).fault)
