"""Narrow weights at the edges of the GPU kernels' tiles, and at sizes that lap their pipelines.

The fastest kernels need aligned scales, and an output, bias and c in x's type. These cases have
them, unless they say otherwise.
"""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label
from execution import check_replay, check_same_bits, check_wrong_offsets
from harness import verify_trial
from late_inputs import check_with_late
from product_cases import operands, term, verify, with_norm
from random_cases import verify_random_case
from schemes import KINDS, SCHEMES, checkpoint, depth, each_scheme

from tilewright.stress import weights_cases
from tilewright.testing import (
    Product,
    ProductExpectation,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.memory import guarded
from tilewright.testing.trials import product_trial

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda")

HEIGHTS = [1, 5, 8, 9, 16, 17, 32, 33, 64, 65, 130, 300]
# N, and a K that is rounded up to whole groups.
SIZES = [(64, 24), (96, 136), (288, 400), (160, 1160), (416, 72), (1056, 600), (224, 4360)]
# One for each way to widen a weight.
MAIN = ["int4-128", "int4-32-zeros-shuffled", "mxfp4", "nvfp4", "int8-line", "e4m3-32"]
GPT_OSS = {"interleaved": True, "limit": 1.5, "silu_alpha": 1.702, "up_offset": 1.0}

each_kind = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", MAIN)
each_type = pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)


def spec(kind, dtype, **fields):
    """Under fp16, the fastest kernels need int4's scales in fp16 too."""
    fields |= KINDS[kind] | {"dtype": dtype}
    if dtype == FP16 and "scheme" in fields:
        fields["scheme"] = replace(fields["scheme"], scale_dtype=FP16)
    return operands(DEVICE, **fields)


def fitting(kind, k):
    scheme = KINDS[kind].get("scheme")
    return depth(scheme, k) if scheme else k


def dense(kind, dtype, m, n, k, seed=0, **options):
    return gemm_problem(m, n, fitting(kind, k), spec(kind, dtype, seed=seed), **options)


def grouped(kind, dtype, sizes, n, k, seed=0, **options):
    return grouped_problem(sizes, n, fitting(kind, k), spec(kind, dtype, seed=seed), **options)


def layer(build, kind, dtype, tokens, sizes=(288, 160), experts=6, seed=0, **options):
    hidden, width = (fitting(kind, size) for size in sizes)
    options["weight_only"] = "scheme" not in KINDS[kind]
    stored = spec(kind, dtype, seed=seed)
    return build(tokens, experts, 2, hidden, width, stored, **options)


def with_biases(problem):
    experts, hidden, width = problem.w_down.shape
    return problem.with_options(
        gate_up_bias=term(problem, (experts, 2 * width), problem.x.dtype),
        down_bias=term(problem, (experts, hidden), problem.x.dtype, seed=2),
    )


def in_turn(choices, *turns):
    """Each of these gets its share of the cases, with no need for every mix."""
    return choices[sum(turns) % len(choices)]


@pytest.mark.parametrize("m", [64, 256])
@each_type
@each_scheme
def test_each_weight_is_exact_under_scales_that_are_powers_of_two(scheme, dtype, m):
    """A failure names the k, as its row, and the column of each weight that is misread."""
    stored = replace(checkpoint((160, 256), scheme, DEVICE), global_scale=None)
    if scheme.format == "int4":
        stored = replace(stored, scales=stored.scales.float().log2().round().exp2().to(dtype))
    weights, wanted = stored.pack(), stored.true_values().T
    for x in torch.eye(256, dtype=dtype, device=DEVICE).split(m):
        verify(Product(x, weights), known=x.double() @ wanted)


@pytest.mark.parametrize("m", HEIGHTS)
@each_type
@each_kind
def test_heights(kind, dtype, m):
    size = in_turn(SIZES, HEIGHTS.index(m), [*KINDS].index(kind), 3 * (dtype == FP16))
    verify(dense(kind, dtype, m, *size))


@pytest.mark.parametrize(("m", "n"), [(3, 40), (20, 67), (70, 136), (140, 272)], ids=label)
@main_kinds
def test_widths_that_are_not_multiples_of_32(kind, m, n):
    verify(dense(kind, BF16, m, n, 264))


@pytest.mark.parametrize(
    "size",
    [(2, 4096, 4096), (16, 28672, 520), (64, 256, 14336), (200, 256, 8200), (2100, 2336, 392)],
    ids=label,
)
@main_kinds
def test_sizes_that_fill_a_gpu(kind, size):
    verify(dense(kind, BF16, *size))


@pytest.mark.parametrize("m", [7, 130])
@pytest.mark.parametrize("out_dtype", [FP32, FP16, E4M3], ids=label)
@pytest.mark.parametrize("kind", ["int4-128", "mxfp4", "nvfp4", "int8-line"])
def test_other_types_of_output(kind, out_dtype, m):
    verify(dense(kind, BF16, m, 160, 1160, out_dtype=out_dtype))


@pytest.mark.parametrize("m", [2, 40, 130])
@main_kinds
def test_epilogues(kind, m):
    turn = MAIN.index(kind) + m
    dtype, activation = in_turn([BF16, FP16], turn // 4), in_turn(["relu", "gelu", "silu"], turn)
    problem = dense(kind, dtype, m, 288, 400)
    bias, c = term(problem, (288,), dtype), term(problem, (m, 288), dtype, seed=2)
    verify(problem.with_options(bias=bias, c=c, alpha=0.5, beta=-2.0, activation=activation))
    scales = {"a_scale": term(problem, (m, 1)), "b_scale": term(problem, (1, 288), seed=2)}
    verify(problem.with_options(**scales | problem.options))


@pytest.mark.parametrize("m", [2, 40, 130])
@pytest.mark.parametrize("kind", ["int4-128", "nvfp4"])
def test_c_may_be_out(kind, m):
    problem = dense(kind, BF16, m, 288, 400)
    c = term(problem, (m, 288), BF16)

    def c_and_out():
        return dict.fromkeys(("c", "out"), guarded(c))

    verify_trial(replace(product_trial(problem.with_options(c=c)), new_outputs=c_and_out))


@pytest.mark.parametrize("shape", [(), (288,), (3, 1), (3, 288)], ids=str)
@pytest.mark.parametrize("m", [4, 70])
def test_global_scales(m, shape):
    problem = dense("nvfp4", BF16, m, 288, 144, batch=3, gated=m > 4 or len(shape) == 1)
    scale = guarded(term(problem, shape).abs() / 2000 + 2e-4)
    verify(replace(problem, b=replace(problem.b, global_scale=scale)))


@pytest.mark.parametrize(("m", "width"), [(1, 96), (24, 416), (130, 160)], ids=label)
@each_kind
def test_gates(kind, m, width):
    dtype = in_turn([BF16, BF16, FP16], [*KINDS].index(kind), width // 32)
    problem = dense(kind, dtype, m, 2 * width, 400, gated=True, activation="silu")
    verify(problem.with_options(bias=term(problem, (2 * width,), dtype)))


@pytest.mark.parametrize(("m", "offset"), [(1, 0.0), (9, 1.0), (33, 0.5), (130, 1.0)], ids=label)
@each_type
@main_kinds
def test_a_norm(kind, dtype, m, offset):
    gate = {"gated": True, "activation": "silu"} if (m + MAIN.index(kind)) % 2 else {}
    problem = dense(kind, dtype, m, 320, in_turn([400, 2056], MAIN.index(kind) // 2), **gate)
    problem.a.mul_(term(problem, (m, 1)).exp2())
    verify(with_norm(problem, norm_eps=1e-5, norm_offset=offset))


@pytest.mark.parametrize("m", [5, 70])
@pytest.mark.parametrize("shared", ["neither", "a", "b"])
@pytest.mark.parametrize("kind", ["int4-32-zeros-shuffled", "nvfp4", "e4m3-32"])
def test_batches(kind, shared, m):
    problem = dense(kind, BF16, m, 160, 264, batch=3)
    if shared == "a":
        problem = replace(problem, a=problem.a[0])
    elif shared == "b":
        problem = replace(problem, b=problem.b.expert(1) if kind in SCHEMES else problem.b[1])
    verify(problem)


GROUPS = {
    "short": [0, 3, 0, 0, 1, 8, 9, 17, 0],
    "tall": [70, 0, 300, 1, 129, 256],
    "many": [1, 0, 2] * 14,
}


@pytest.mark.parametrize("sizes", ["short", "tall"])
@each_type
@each_kind
def test_grouped(kind, dtype, sizes):
    n, k = in_turn(SIZES[1:4], [*KINDS].index(kind), dtype == FP16)
    problem = grouped(kind, dtype, GROUPS[sizes], n, k, padding=in_turn([0, 5, 300], n // 32))
    bias = term(problem, (len(GROUPS[sizes]), n), dtype) if n > 96 else None
    verify(problem.with_options(bias=bias))


@pytest.mark.parametrize(("sizes", "n", "k"), [("many", 1568, 264), ("short", 96, 8200)])
@pytest.mark.parametrize("kind", ["int4-32-zeros-shuffled", "mxfp4", "e4m3-32"])
def test_groups_that_fill_a_gpu(kind, sizes, n, k):
    verify(grouped(kind, BF16, GROUPS[sizes], n, k, padding=3))


@pytest.mark.parametrize("kind", ["int4-32-zeros-shuffled", "mxfp4"])
def test_only_empty_groups(kind):
    verify(grouped(kind, BF16, [0, 0, 0], 96, 128, padding=70), known=0)


@pytest.mark.parametrize(
    ("offsets", "lost"),
    [
        ([-5, 200, 250, 300], range(200)),
        ([100, 200, 150, 300], range(100, 300)),
        ([100, 200, 250, 311], range(250, 310)),
        ([2**31 - 1, 1 - 2**31, 2**31 - 1, 0], range(310)),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("kind", ["int4-32-zeros-shuffled", "mxfp4", "e4m3-32"])
def test_wrong_offsets(kind, offsets, lost):
    problem = grouped(kind, BF16, [100, 100, 50, 50], 96, 136, padding=10)
    check_wrong_offsets(problem, offsets, lost)


@pytest.mark.parametrize("tokens", [1, 3, 16, 40])
@pytest.mark.parametrize("kind", [name for name in KINDS if not name.endswith("tensor")])
def test_routed_moe(kind, tokens):
    dtype = in_turn([BF16, BF16, FP16], [*KINDS].index(kind), tokens // 3)
    problem = layer(routed_layer, kind, dtype, tokens)
    verify(with_norm(problem, residual=term(problem, problem.x.shape, dtype) / 4))


@pytest.mark.parametrize("tokens", [3, 300])
@each_type
@main_kinds
def test_moe(kind, dtype, tokens):
    verify(layer(expert_layer, kind, dtype, tokens))


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("build", [expert_layer, routed_layer])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("mxfp4", BF16), ("int4-128-zeros", FP16), ("nvfp4", BF16), ("int8-line", FP16)],
    ids=label,
)
def test_interleaved_gates_with_the_options_of_gpt_oss(kind, dtype, build, tokens):
    verify(with_biases(layer(build, kind, dtype, tokens, **GPT_OSS)))


@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_as_wide_as_gpt_oss(tokens):
    problem = layer(routed_layer, "mxfp4", BF16, tokens, (2880, 2880), experts=3, **GPT_OSS)
    verify(with_norm(with_biases(problem)))


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_layer_may_mix_formats(tokens):
    problem = layer(routed_layer, "nvfp4", BF16, tokens, (288, 128))
    verify(replace(problem, w_down=checkpoint((6, 288, 128), "int4-64-zeros", DEVICE).pack()))


@pytest.mark.parametrize("m", [1, 17, 64, 130, 300])
@pytest.mark.parametrize("a_scale", ["block", "line"])
def test_fp8_in_blocks_of_32(a_scale, m):
    stored = operands(DEVICE, "e4m3", scales=(a_scale, "block"), scale_block=32)
    n, k = in_turn(SIZES[1:], m, a_scale == "line")
    verify(gemm_problem(m, n, k, stored))
    verify(grouped_problem([m, 0, 3], 160, 264, stored, padding=5))


@pytest.mark.parametrize("tokens", [1, 40, 300])  # The last has its choices sorted in another way.
@each_type
def test_experts_that_round_their_inputs_in_blocks_of_32(dtype, tokens):
    verify(expert_layer(tokens, 6, 2, 296, 160, spec("e4m3-32", dtype)))


CALLS = {
    "skinny": lambda seed: with_norm(dense("int4-128", BF16, 4, 288, 2048, seed)),
    "ordered": lambda seed: dense("int4-32-zeros-shuffled", FP16, 130, 160, 1160, seed),
    "grouped": lambda seed: grouped("e4m3-32", BF16, [3, 0, 70][:: 1 - 2 * seed], 96, 400, seed),
    "routed": lambda seed: layer(routed_layer, "mxfp4", BF16, 2, seed=seed),
}
each_call = pytest.mark.parametrize("build", CALLS.values(), ids=CALLS)


@each_call
def test_a_replay_reads_new_inputs(build):
    check_replay(build(0), build(1), DEVICE)


@each_call
def test_the_same_bits_beside_a_busy_stream(build):
    check_same_bits(build(0), DEVICE)


def test_a_call_goes_by_its_final_inputs():
    for kind in ("int4-128-zeros", "int4-32-zeros-shuffled"):
        problem = dense(kind, FP16, 2, 256, 256)
        fault = ProductExpectation(problem).fault
        for tensor in problem.tensors():
            check_with_late(problem, tensor.as_strided([64], [1]).view(torch.int32), fault)


@each_scheme
def test_packing_gives_the_bytes_that_it_gives_on_the_cpu(scheme):
    stored = checkpoint((2, 40, depth(scheme, 262)), scheme)
    moved = {name: x.to(DEVICE) for name, x in vars(stored).items() if torch.is_tensor(x)}
    here, there = stored.pack().tensors(), replace(stored, **moved).pack().tensors()
    torch.testing.assert_close(there, here, rtol=0, atol=0, check_device=False, check_stride=True)


@pytest.mark.parametrize("seed", range(12, 36))
@pytest.mark.parametrize("draw", weights_cases.DRAWS, ids=lambda draw: draw.__name__)
def test_more_random_cases(draw, seed):
    verify_random_case(draw, seed, DEVICE)
