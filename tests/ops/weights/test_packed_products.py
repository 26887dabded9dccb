"""Every operator multiplies by packed weights' true values, with every option."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, FP64, normal
from harness import each_operator
from product_cases import destination, operators_of, term, verify, with_norm
from random_cases import verify_random_case
from refusals import refuses_then_works
from schemes import SCHEMES, checkpoint, depth, each_scheme, fullest_schemes

import tilewright as tw
from tilewright import operators
from tilewright.stress import weights_cases
from tilewright.testing import (
    Operands,
    Product,
    ProductExpectation,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.trials import exact_fault

# On a CPU, one row takes the loop that widens as it streams, and five one that stores first.
each_loop = pytest.mark.parametrize("m", [1, 5])
each_height = pytest.mark.parametrize("m", [1, 5, 70])


def verify_by_definition(x, stored, **options):
    """The oracle sees the checkpoint's own values, and nothing that was packed."""
    options = {"out_dtype": FP32} | options
    expectation = ProductExpectation(Product(x, stored.true_values().mT, None, options))
    problem = Product(x, stored.pack(), None, options)
    each_operator(
        operators_of(problem), problem, lambda name: expectation.fault(problem.run(backend=name))
    )


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 2), (1, 67, 4200), (2, 33, 2100), (3, 5, 1100), (4, 9, 134), (29, 70, 166)],
    ids=str,
)
@each_scheme
def test_sizes(device, scheme, m, n, k):
    k = depth(scheme, k)
    verify_by_definition(guarded(normal((m, k), device, BF16)), checkpoint((n, k), scheme, device))


@pytest.mark.parametrize("m", [2, 96])
@each_scheme
def test_each_weight_is_exact(device, scheme, m):
    k = depth(scheme, 80)
    stored = replace(checkpoint((9, k), scheme, device), global_scale=None)
    x = torch.eye(k, dtype=FP16, device=device)[torch.randperm(k)[:m]]
    wanted = (x.double() @ stored.true_values().T).float()
    verify(Product(x, stored.pack(), None, {"out_dtype": FP32}), known=wanted)


@each_loop
def test_a_weight_of_zero_hides_an_outlier(device, m):
    """Which it would not, if the zeros were taken off after the sum."""
    stored, x = checkpoint((32, 128), "int4-64-zeros", device), normal((m, 128), device, BF16)
    stored.zeros[:, 0], stored.codes[:, 3], x[:, 6] = 11, 0xBB, 1e30
    for dtype in (FP32, BF16):
        verify_by_definition(x, stored, out_dtype=dtype)


@each_loop
@pytest.mark.parametrize("dtype", [FP64, E4M3, E5M2, torch.float8_e8m0fnu], ids=str)
def test_unusual_scales_and_zeros(device, dtype, m):
    stored = checkpoint((35, 128), "int4-64-zeros", device)
    stored = replace(
        stored, scales=(torch.rand(35, 2, device=device) + 0.5).to(dtype), zeros=stored.zeros * 17
    )
    verify_by_definition(normal((m, 128), device, FP16), stored)


@each_height
@pytest.mark.parametrize("power", [0, 1, 250])
def test_the_ends_of_e8m0(device, power, m):
    stored = checkpoint((32, 64), "mxfp4", device)
    stored.scales.fill_(power)
    x = normal((m, 64), device, BF16) * (2.0**100 if power < 127 else 2.0**-100)
    for dtype in (FP32, BF16):
        verify_by_definition(x, stored, alpha=2.0**27 if power < 127 else 2.0**-23, out_dtype=dtype)


@each_height
@pytest.mark.parametrize(("name", "nan"), [("mxfp4", 255), ("nvfp4", 0x7F), ("nvfp4", 0xFF)])
def test_a_nan_scale_spoils_its_column_alone(device, name, nan, m):
    stored = checkpoint((64, 96), name, device)
    stored.scales.view(torch.uint8)[[3, 63], [0, -1]] = nan
    stored.codes[3] = 0
    problem = Product(normal((m, 96), device, BF16), stored.pack())
    wanted = stored.true_values().isnan()
    assert problem.b.dequantize().isnan().equal(wanted)
    each_operator(
        operators_of(problem),
        problem,
        lambda name: exact_fault(problem.run(backend=name).isnan(), wanted.any(1)),
    )


@each_loop
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS)
def test_types_and_layouts_of_x(device, layout, dtype, m):
    scheme = SCHEMES["int4-32-zeros-shuffled"]
    verify(
        gemm_problem(
            m, 20, 96, Operands(device=device, dtype=dtype, layouts=(layout, ""), scheme=scheme)
        )
    )


@each_loop
@fullest_schemes
def test_epilogues_and_the_norm(device, scheme, m):
    problem = gemm_problem(m, 134, 160, Operands(device=device, scheme=scheme))
    bias, c = term(problem, (134,)), term(problem, (m, 134), BF16)
    verify(problem.with_options(bias=bias, c=c, alpha=0.5, beta=-2.0, activation="gelu"))
    scales = {"a_scale": term(problem, (m, 1)), "b_scale": term(problem, (1, 134))}
    verify(problem.with_options(**scales, out_dtype=FP16))
    verify(with_norm(problem, norm_offset=1.0, gated=True, activation="silu", bias=bias))


@fullest_schemes
@pytest.mark.parametrize(("x_batch", "w_batch"), [((3,), ()), ((), (3,)), ((3,), (3,))], ids=str)
def test_batches(device, scheme, x_batch, w_batch):
    x = normal((*x_batch, 2, 64), device, BF16)
    verify_by_definition(x, checkpoint((*w_batch, 9, 64), scheme, device))


def test_matrices_that_share_only_their_codes(device):
    weights = checkpoint((3, 9, 64), "nvfp4", device).pack()
    weights = replace(weights, codes=weights.codes[:1].expand(3, -1, -1))
    verify(Product(normal((3, 2, 64), device, BF16), weights))


@fullest_schemes
def test_rows_can_be_sliced(device, scheme):
    whole, x = checkpoint((40, 64), scheme, device).pack(), normal((2, 64), device, BF16)
    parts = {name: tensor[..., 7:30] for name, tensor in whole.tensors().items() if name != "order"}
    part = replace(whole, **parts | {"codes": whole.codes[7:30]})
    assert part.dequantize().equal(whole.dequantize()[7:30])
    verify(Product(x, part))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0)])
@fullest_schemes
def test_empty_sizes(device, scheme, m, n, k):
    out = gemm_problem(m, n, k, Operands(device=device, scheme=scheme)).run(
        bias=torch.ones(n, device=device)
    )
    assert out.equal(torch.ones(m, n, dtype=BF16, device=device))


@each_scheme
def test_grouped(device, scheme):
    problem = grouped_problem(
        [1, 0, 30, 2], 37, depth(scheme, 70), Operands(device=device, scheme=scheme), padding=3
    )
    verify(problem.with_options(bias=term(problem, (4, 37))))


def test_no_groups(device):
    verify(grouped_problem([], 5, 32, Operands(device=device, scheme=SCHEMES["nvfp4"]), padding=3))


@pytest.mark.parametrize("tokens", [1, 19])
@each_scheme
def test_moe(device, scheme, tokens):
    verify(
        expert_layer(
            tokens,
            4,
            2,
            depth(scheme, 130),
            depth(scheme, 70),
            Operands(device=device, scheme=scheme),
        )
    )


@pytest.mark.parametrize("build", [expert_layer, routed_layer])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_the_experts_of_gpt_oss(device, build, dtype):
    options = {"interleaved": True, "limit": 1.5, "silu_alpha": 1.702, "up_offset": 1.0}
    layer = build(
        7, 4, 2, 96, 160, Operands(device=device, dtype=dtype, scheme=SCHEMES["mxfp4"]), **options
    )
    layer = layer.with_options(gate_up_bias=term(layer, (4, 320)), down_bias=term(layer, (4, 96)))
    verify(layer if build is expert_layer else with_norm(layer, residual=layer.x))


def test_a_layer_may_mix_formats(device):
    layer = expert_layer(3, 4, 2, 128, 64, Operands(device=device, scheme=SCHEMES["mxfp4"]))
    verify(replace(layer, w_down=checkpoint((4, 128, 64), "int4-64-zeros", device).pack()))


def test_get_operators(device):
    problem = gemm_problem(2, 9, 64, Operands(device=device, scheme=SCHEMES["nvfp4"]))
    arguments = operators.GemmArguments(problem.a, problem.b, destination(problem), FP32)
    found = operators.get_operators(arguments)
    assert [each.metadata.name for each in found] == problem.operators()
    found[0].run(arguments)
    assert ProductExpectation(problem).fault(arguments.out) is None


def test_threads_do_not_change_the_bits():
    problem, threads = (
        gemm_problem(2, 300, 256, Operands(scheme=SCHEMES["nvfp4"])),
        torch.get_num_threads(),
    )
    try:
        outs = [(torch.set_num_threads(count), problem.run(out_dtype=FP32))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert outs[0].equal(outs[1])


@pytest.mark.parametrize("m", [1, 512])
def test_no_wide_copy_of_the_weights_is_made(m):
    codes, scales = (
        torch.empty(16384, 4096, dtype=torch.uint8, device="meta"),
        torch.empty(16384, 256),
    )
    weights = tw.pack_weights(codes, scales.to("meta"), format="int4")
    x = torch.empty(m, 8192, dtype=BF16, device="meta")
    most = max(each.workspace_bytes for each in tw.supported_operators(tw.gemm, x, weights))
    assert most / torch.get_num_threads() < weights.nbytes / 32


@pytest.mark.parametrize("wild", [-1, 64, 2**31 - 1, -(2**31)])
def test_a_corrupt_order_reads_only_x(device, wild):
    problem = gemm_problem(
        2, 32, 64, Operands(device=device, scheme=SCHEMES["int4-32-zeros-shuffled"])
    )
    problem.b.order[::3] = wild
    each_operator(  # All around x is NaN.
        operators_of(problem),
        problem,
        lambda name: None if problem.run(backend=name).isfinite().all() else "is not finite",
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("draw", weights_cases.DRAWS, ids=lambda draw: draw.__name__)
def test_random_cases(device, draw, seed):
    verify_random_case(draw, seed, device)


def int4(*shape):
    return checkpoint(shape, "int4-32-zeros-shuffled").pack()


PROBLEMS = {
    "gemm": lambda o: gemm_problem(3, 8, 64, o),
    "gated": lambda o: gemm_problem(3, 8, 64, o, gated=True),
    "grouped": lambda o: grouped_problem([1, 2], 8, 64, o),
    "moe": lambda o: expert_layer(3, 2, 1, 64, 32, o),
}
BAD_VALUES = [
    ("gemm", "a", lambda: torch.zeros(3, 64).to(E4M3)),
    ("gemm", "a", lambda: torch.zeros(3, 64, dtype=torch.int8)),
    ("gemm", "b", lambda: int4(8, 96)),
    ("gemm", "b", lambda: int4(64, 32)),
    ("gemm", "b", lambda: int4(8, 64).codes.T),
    ("gemm", "b", lambda: int4(8, 64).to("meta")),
    ("gemm", "a_scale", lambda: torch.ones(3, 2)),
    ("gemm", "b_scale", lambda: torch.ones(2, 1)),
    ("gated", "b", lambda: int4(7, 64)),
    ("grouped", "b", lambda: int4(8, 64)),
    ("grouped", "b", lambda: int4(2, 8, 32)),
    ("moe", "w_gate_up", lambda: int4(64, 64)),
    ("moe", "w_gate_up", lambda: int4(2, 64, 96)),
    ("moe", "w_down", lambda: int4(3, 64, 32)),
    ("moe", "w_down", lambda: torch.zeros(2, 64, 32, dtype=BF16)),
    ("moe", "down_scale", lambda: torch.ones(2, 1, 1)),
]


@pytest.mark.parametrize(("call", "name", "make"), BAD_VALUES)
def test_bad_values(call, name, make):
    problem = PROBLEMS[call](Operands(scheme=SCHEMES["mxfp4"]))
    refuses_then_works(problem, ValueError, name, **{name: make()})


# What may go wrong where an engine rebuilds weights from its buffers.
BAD_FIELDS = [
    ("b", {"format": "nf4"}),
    ("b", {"k": -64}),
    ("b", {"k": 62}),
    ("b.codes", {"k": 128}),
    ("b.codes", {"codes": torch.zeros(8, 32, dtype=torch.int8)}),
    ("b.codes", {"codes": torch.zeros(32, 8, dtype=torch.uint8).T}),
    ("b.codes", {"codes": torch.zeros(32, dtype=torch.uint8)}),
    ("b.scales", {"format": "mxfp4"}),
    ("b.scales", {"scales": torch.ones(8, 2)}),
    ("b.scales", {"scales": torch.ones(8, 2).T}),
    ("b.scales", {"scales": torch.ones(4, 8)}),
    ("b.scales", {"scales": torch.ones(2, 8, dtype=torch.int16)}),
    ("b.zeros", {"zeros": torch.zeros(2, 8)}),
    ("b.zeros", {"zeros": torch.zeros(1, 8, dtype=torch.uint8)}),
    ("b.zeros", {"zeros": torch.zeros(2, 9, dtype=torch.uint8)[:, :8]}),
    ("b.global_scale", {"global_scale": torch.ones(())}),
    ("b.order", {"order": torch.arange(64)}),
    ("b.order", {"order": torch.arange(32).int()}),
]


@pytest.mark.parametrize(("name", "fields"), BAD_FIELDS)
def test_weights_that_were_put_together_wrongly(name, fields):
    problem = PROBLEMS["gemm"](Operands(scheme=SCHEMES["int4-32-zeros-shuffled"]))
    refuses_then_works(problem, ValueError, name, b=replace(problem.b, **fields))


@pytest.mark.parametrize("field", ["format", "k", "codes", "scales", "order"])
def test_fields_of_the_wrong_kind(field):
    problem = PROBLEMS["gemm"](Operands(scheme=SCHEMES["mxfp4"]))
    refuses_then_works(problem, TypeError, f"b.{field}", b=replace(problem.b, **{field: 1.5}))


def test_an_output_inside_the_scales():
    problem = gemm_problem(1, 8, 64, Operands(scheme=SCHEMES["int4-32"]))
    refuses_then_works(problem, ValueError, "b.scales", out=problem.b.scales[:1])
