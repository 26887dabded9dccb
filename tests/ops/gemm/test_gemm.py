"""`gemm` in every type, layout, scale, epilogue and output type, and at sizes that test tilings."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, label, sized
from harness import each_operator, needs_cuda_build
from product_cases import (
    INT32,
    LAYOUTS,
    MAIN_TYPES,
    TYPES,
    destination,
    fill,
    operands,
    operators_of,
    term,
    verify,
)

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.testing import Product, ProductExpectation, gemm_problem
from tilewright.testing.memory import AWKWARD_LAYOUTS, bits, guarded, guards_intact
from tilewright.testing.product_builders import SCALES
from tilewright.testing.trials import exact_fault

# Each is M, N and K.
SMALL_SIZES = [
    (1, 1, 1),
    (1, 200, 264),
    (7, 8, 8),
    (200, 1, 136),
    (16, 64, 64),
    (17, 65, 63),
    (64, 128, 128),
    (129, 257, 65),
    (33, 72, 1100),
]
GPU_SIZES = [
    (256, 256, 256),  # Whole tiles only.
    (255, 384, 640),  # Odd numbers of tiles leave half a cluster idle.
    (769, 320, 1160),  # More steps than a pipeline has stages.
    (1100, 1672, 392),
    (3000, 4232, 264),  # Several waves, and a ragged last one.
    (17000, 64, 128),
    (3, 35000, 520),
    (1, 128, 32768),  # One tile, and far more steps than there are SMs.
    (48, 704, 9000),  # Many parts a tile.
    (320, 4096, 4168),  # Two parts a tile, and a short last block of K.
    (2048, 2304, 2048),  # Split tiles after whole ones.
]


def ragged(device):
    """A size with whole and partial tiles in each dimension."""
    return sized(device, cpu=(21, 136, 264), gpu=(333, 328, 680))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("types", TYPES)
def test_types_and_layouts(device, types, layouts):
    verify(gemm_problem(*ragged(device), operands(device, types, layouts)))


@pytest.mark.parametrize("types", [*MAIN_TYPES, "fp32", "int8"])
@pytest.mark.parametrize("size", SMALL_SIZES, ids=label)
def test_small_sizes(device, size, types):
    verify(gemm_problem(*size, operands(device, types)))


@pytest.mark.gpu
@pytest.mark.parametrize("types", [*MAIN_TYPES, "int8"])
@pytest.mark.parametrize("size", GPU_SIZES, ids=label)
def test_sizes_that_fill_a_gpu(size, types):
    verify(gemm_problem(*size, operands("cuda", types)))


@pytest.mark.parametrize("types", ["fp16", "fp32", "e4m3-lines", "int8"])
@pytest.mark.parametrize("layouts", ["kk", "mn"])
def test_a_larger_product(device, types, layouts):
    size = sized(device, cpu=(270, 530, 1100), gpu=(1100, 2500, 3000))
    verify(gemm_problem(*size, operands(device, types, layouts)))


@pytest.mark.gpu
@pytest.mark.parametrize("types", [*MAIN_TYPES, "int8"])
def test_the_default_choice_at_every_tile_height(types):
    for rows in range(15, 290, 16):
        problem = gemm_problem(rows, 1024, 1024, operands("cuda", types))
        fault = ProductExpectation(problem).fault(problem.run(out=destination(problem)))
        assert fault is None, f"{problem.operators()[0]}: {fault}"


@pytest.mark.gpu
@pytest.mark.parametrize("types", ["bf16", "e4m3-blocks"])
@pytest.mark.parametrize("rows", [3, 9, 41, 71, 137, 263, 281, 297, 319, 601])
def test_leftovers_past_the_last_row_and_column_do_no_harm(rows, types):
    """Hopper loads nothing there, so its stages still hold the product before, which is NaN."""
    problem = gemm_problem(rows, 168, 1024, operands("cuda", types))
    expectation = ProductExpectation(problem)
    nan = torch.full((4096, 2048), torch.nan, device="cuda").to(problem.a.dtype)

    def check(name):
        tw.gemm(nan, nan.T)
        return expectation.fault(problem.run(backend=name))

    each_operator(problem.operators(), problem, check)


@pytest.mark.parametrize(
    ("types", "scales"),
    [
        *(("e4m3", (a, b)) for a in (None, *SCALES) for b in ("tensor", "line", "block")),
        ("e4m3", ("number", "number")),
        ("e4m3", ("block", None)),
        ("e5m2", ("block", "block")),
        ("e4m3-e5m2", ("block", "block")),
        ("bf16", ("line", "line")),
        ("fp32", ("tensor", "number")),
        ("int8", ("line", "line")),
        ("int8", ("number", "tensor")),
    ],
    ids=label,
)
def test_scales(device, types, scales):
    spec = operands(device, types, scales=scales)
    verify(gemm_problem(*ragged(device), spec, out_dtype=BF16))


@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS)
@pytest.mark.parametrize("types", ["e4m3-lines", "e4m3-blocks"])
def test_scales_with_any_strides(device, types, layout):
    problem = gemm_problem(*ragged(device), operands(device, types))
    verify(problem.with_options(**{k: guarded(v, layout) for k, v in problem.options.items()}))


def epilogue(problem, name):
    *_, m, n = problem.out_shape
    return {
        "alpha": lambda: {"alpha": -0.3},
        "bias": lambda: {"bias": term(problem, (n,), BF16)},
        "strided_bias": lambda: {"bias": term(problem, (n,), FP16, "every_other_column")},
        "row_bias": lambda: {"bias": term(problem, (m, 1))},
        "c": lambda: {"c": term(problem, problem.out_shape, BF16, "pitched"), "beta": 1.0},
        "column_major_c": lambda: {"c": term(problem, (m, n), FP32, "column_major"), "beta": -2.0},
        "broadcast_c": lambda: {"c": term(problem, (1, n), FP16), "beta": 0.5},
        "all": lambda: (
            epilogue(problem, "bias")
            | epilogue(problem, "c")
            | {"alpha": 1.5, "beta": 0.5, "activation": "gelu"}
        ),
    }[name]()


@pytest.mark.parametrize("types", [*MAIN_TYPES, "fp32"])
@pytest.mark.parametrize(
    "name", ["alpha", "bias", "strided_bias", "row_bias", "c", "column_major_c", "broadcast_c"]
)
def test_epilogues(device, name, types):
    problem = gemm_problem(*ragged(device), operands(device, types))
    verify(problem.with_options(**epilogue(problem, name)))


@pytest.mark.parametrize("types", [*MAIN_TYPES, "fp32"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(device, activation, types):
    spec = operands(device, types)
    verify(gemm_problem(*ragged(device), spec, activation=activation, alpha=2.0))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_far_from_zero(device, activation):
    verify(gemm_problem(64, 64, 64, operands(device), activation=activation, alpha=1e20))


@pytest.mark.parametrize("name", [None, "all"])
@pytest.mark.parametrize("out_dtype", [FP16, BF16, FP32, E4M3, E5M2], ids=label)
@pytest.mark.parametrize("types", ["fp16", "e4m3-lines", "e4m3-blocks"])
def test_output_types(device, types, out_dtype, name):
    problem = gemm_problem(*ragged(device), operands(device, types), out_dtype=out_dtype)
    verify(problem.with_options(**epilogue(problem, name)) if name else problem)


@pytest.mark.parametrize("types", MAIN_TYPES)
def test_a_whole_epilogue_after_a_split_sum(device, types):
    size = sized(device, cpu=(5, 40, 6000), gpu=(130, 200, 12000))
    problem = gemm_problem(*size, operands(device, types))
    verify(problem.with_options(**epilogue(problem, "all")))


@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=label)
def test_an_fp8_output_saturates(device, out_dtype):
    verify(gemm_problem(70, 72, 64, operands(device), alpha=1e5, out_dtype=out_dtype))


@pytest.mark.parametrize("size", [(40, 72, 2100), (150, 131, 300)], ids=label)
def test_int8_arithmetic_is_exact(device, size):
    problem = gemm_problem(*size, operands(device, "int8"), beta=1.0, activation="relu")
    fill(problem.a[0], -128)
    fill(problem.b[:, 0], -128)
    fill(problem.b[:, 1], 127)
    c = term(problem, problem.out_shape, INT32)
    verify(problem.with_options(bias=term(problem, size[1:2], INT32), c=c))


def test_int8_sums_wrap(device):
    problem = gemm_problem(3, 8, 2**17 + 128, operands(device, "int8"))
    fill(problem.a, -128)
    fill(problem.b, -128)

    def check(name):
        got = problem.run(backend=name).unique().tolist()
        return None if got == [2**21 - 2**31] else f"the sums are {got}"

    each_operator(problem.operators(), problem, check)


@needs_cuda_build
@pytest.mark.parametrize("rows", [1, 64, 4096])
def test_an_h100_runs_int8_on_wgmma(rows):
    a, w = (torch.empty(side, 4096, dtype=torch.int8, device="meta") for side in (rows, 4096))
    assert Inquiry(tw.gemm, a, w.T).operators("90a")[0].name.startswith("hopper.")


@pytest.mark.parametrize("out_layout", [None, "contiguous", "pitched_columns", *AWKWARD_LAYOUTS])
@pytest.mark.parametrize("types", ["bf16", "fp32", "int8"])
def test_output_layouts(device, types, out_layout):
    verify(gemm_problem(*ragged(device), operands(device, types)), out_layout=out_layout)


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("size", [(300, 328, 136), (20, 72, 5000)], ids=label)
def test_c_may_be_the_output(device, size, types):
    problem = gemm_problem(*size, operands(device, types), beta=0.5)
    c = term(problem, problem.out_shape, BF16, "pitched")
    expectation = ProductExpectation(problem.with_options(c=c))

    def check(name):
        out = guarded(c, "pitched")
        problem.run(backend=name, c=out, out=out)
        return expectation.fault(out) if guards_intact(out) else "wrote outside of out"

    each_operator(operators_of(problem, c=c, out=c), problem, check)


@pytest.mark.parametrize("layouts", ["kk", "mn", ("transposed", "odd_rows")], ids=label)
@pytest.mark.parametrize("types", [*MAIN_TYPES, "fp32"])
def test_batches(device, types, layouts):
    size = sized(device, cpu=(9, 40, 136), gpu=(200, 200, 264))
    problem = gemm_problem(*size, operands(device, types, layouts), batch=5)
    verify(problem if layouts == "kk" else problem.with_options(**epilogue(problem, "all")))


@pytest.mark.parametrize("shared", ["a", "b", "expanded b"])
def test_a_batch_that_shares_an_operand(device, shared):
    whole = gemm_problem(70, 72, 136, operands(device), batch=3)
    a, b = whole.a[0] if shared == "a" else whole.a, whole.b if shared == "a" else whole.b[0]
    verify(Product(a, b.expand(3, -1, -1) if shared == "expanded b" else b))


def test_more_products_than_a_grid_has_rows(device):
    spec = operands(device, layouts=("contiguous", "column_major"))
    verify(gemm_problem(1, 8, 8, spec, batch=66_000), out_layout="contiguous")


def test_a_broadcast_row_and_a_matrix_times_itself(device):
    a = gemm_problem(72, 8, 136, operands(device)).a
    verify(Product(a, a.T))
    verify(Product(a[:1].expand(40, -1), a.T))


@pytest.mark.parametrize("size", [(0, 8, 8), (8, 0, 8), (0, 0, 0)], ids=label)
@pytest.mark.parametrize("batch", [None, 0, 2])
def test_empty_outputs(device, size, batch):
    problem = gemm_problem(*size, operands(device), batch=batch)
    assert problem.run().shape == problem.out_shape
    verify(problem)


@pytest.mark.parametrize("types", ["bf16", "e4m3"])
def test_nan_stays_in_its_row_and_its_column(device, types):
    problem = gemm_problem(70, 136, 200, operands(device, types), activation="relu")
    bits(problem.a)[3, 199] = bits(problem.b)[0, 130] = -1
    wanted = torch.zeros(problem.out_shape, dtype=torch.bool, device=device)
    wanted[3] = wanted[:, 130] = True
    each_operator(
        operators_of(problem),
        problem,
        lambda name: exact_fault(problem.run(backend=name).isnan(), wanted),
    )


@pytest.mark.parametrize("types", TYPES)
def test_the_type_of_a_new_output(device, types):
    problem = gemm_problem(4, 8, 16, operands(device, types))
    wanted = {"fp16": FP16, "fp32": FP32, "int8": INT32}.get(types, BF16)
    assert problem.run().dtype == wanted


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("layouts", ["kk", "kn"])
def test_aligned_weights_are_not_copied(device, types, layouts):
    if device.type == "cuda" and (types, layouts) == ("e4m3-blocks", "kn"):
        pytest.skip("wgmma reads fp8 only along K")
    side = sized(device, cpu=2048, gpu=12288)
    problem = gemm_problem(16, side, side, operands(device, types, layouts))
    choice = tw.supported_operators(tw.gemm, problem.a, problem.b, **problem.options)[0]
    assert choice.workspace_bytes < problem.b.nbytes / 2


@pytest.mark.gpu
def test_hopper_takes_16_bit_and_fp8_products_by_default():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    cases = [(types, "kk", 2048) for types in ("e4m3", "e4m3-lines", "e4m3-blocks")]
    cases += [(types, layouts, 2048) for types in ("bf16", "fp16") for layouts in LAYOUTS]
    cases.append(("bf16", ("contiguous", "column_major"), 4097))
    chosen = {
        case: gemm_problem(2048, 2048, case[2], operands("cuda", *case[:2])).operators()[0]
        for case in cases
    }
    assert {case: name for case, name in chosen.items() if not name.startswith("hopper.")} == {}


@pytest.mark.gpu
def test_fp32_keeps_small_terms_that_follow_a_large_one():
    """One chain of fp32 additions would lose every 1."""
    a, b = torch.ones(1, 128, device="cuda"), torch.ones(128, 8, device="cuda")
    a[0, 0], a[0, 1:32] = 2**24, 0
    assert (tw.gemm(a, b) == 2**24 + 96).all()
