"""`moe`: each form of the layer, any routing, and any layout of its tensors."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, E8M0, FP16, FP32, FP64, label, sized
from harness import each_operator, needs_cuda_build
from product_cases import operands, operators_of, term, verify, with_scales_in

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.testing import expert_layer
from tilewright.testing.memory import AWKWARD_LAYOUTS, bits, guarded
from tilewright.testing.trials import exact_fault

BLOCKS = {"b_dtype": E4M3, "scales": (None, "block")}
FORMS = {
    "bf16": {},
    "fp16": {"dtype": FP16},
    "fp32": {"dtype": FP32},
    "fp8": BLOCKS,
    "fp8-fp16": BLOCKS | {"dtype": FP16},
    "e5m2": BLOCKS | {"b_dtype": E5M2},
}
MAIN_FORMS = ["bf16", "fp8"]
# A GPU sorts up to 512 choices in one way, and more in another.
SORTS = [(256, 5, 2, 64, 32), (171, 5, 3, 64, 32)]
GPT_OSS = {"interleaved": True, "limit": 7.0, "silu_alpha": 1.702, "up_offset": 1.0}


def layer(device, size=None, form="bf16", layouts="kk", **options):
    """The size is the tokens, the experts, top_k, the hidden size and an expert's width."""
    size = size or sized(device, cpu=(9, 4, 2, 136, 136), gpu=(200, 6, 2, 328, 200))
    return expert_layer(*size, operands(device, layouts=layouts, **FORMS[form]), **options)


def with_biases(problem, dtype=BF16):
    shapes = {"gate_up_bias": problem.w_gate_up.shape[:2], "down_bias": problem.w_down.shape[:2]}
    return problem.with_options(**{k: term(problem, shape, dtype) for k, shape in shapes.items()})


@pytest.mark.parametrize("form", FORMS)
def test_types(device, form):
    verify(layer(device, form=form), out_layout=None)


@pytest.mark.parametrize("form", MAIN_FORMS)
@pytest.mark.parametrize(
    "size",
    [
        (1, 16, 8, 256, 128),
        (32, 8, 1, 128, 256),
        (3, 1, 1, 64, 8),
        (70, 1100, 3, 32, 16),
        *SORTS,
        (5, 41, 37, 2120, 8),
    ],
    ids=label,
)
def test_sizes(device, size, form):
    verify(layer(device, size, form))


@pytest.mark.gpu
@pytest.mark.parametrize("form", MAIN_FORMS)
@pytest.mark.parametrize(
    "size", [(1, 32, 8, 2048, 768), (32, 32, 8, 1024, 384), (4100, 16, 4, 512, 384)], ids=label
)
def test_sizes_that_fill_a_gpu(size, form):
    verify(layer("cuda", size, form))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bf16", "fp16", "fp8", "fp8-fp16"])
@pytest.mark.parametrize("size", [(9000, 20, 8, 1040, 128), (3000, 300, 16, 2048, 256)], ids=label)
def test_many_choices_whose_tokens_are_read_in_place(size, form):
    problem = with_biases(layer("cuda", size, form, limit=3.0))
    problem.expert_ids[::5, 1] = problem.expert_ids[7] = -1
    problem.x[7] = torch.nan
    verify(problem)


@pytest.mark.parametrize("form", ["bf16", "fp16", "fp8", "fp8-fp16", "e5m2"])
@pytest.mark.parametrize("tokens", [1, 5, 16])
def test_a_few_tokens_some_of_whose_choices_name_no_expert(device, tokens, form):
    """Token t has t + 1 experts, and the last of several has none. Expert 0 is never chosen."""
    problem = layer(device, (tokens, 12, 7, 392, 264), form)
    problem = with_biases(problem, problem.x.dtype)
    ids = problem.expert_ids.clamp_(min=1)
    for token in range(min(tokens, 6)):
        ids[token, : 6 - token] = 12 if token % 2 else -1
    if tokens > 1:
        ids[-1], problem.x[-1] = -1, torch.nan
    problem.expert_weights[(ids < 0) | (ids == 12)] = torch.nan
    for tensor in (problem.w_gate_up, problem.w_down, *problem.options.values()):
        bits(tensor)[0] = -1
    verify(problem)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
def test_an_expert_is_weighted_before_it_can_overflow(device, dtype, fp8, tokens):
    """Each expert gives 131072 + 16384, which fp16 cannot hold."""
    problem = layer(device, (tokens, 2, 2, 64, 64), "fp8" if fp8 else "bf16")
    x = torch.ones(tokens, 64, dtype=dtype, device=device)
    weights = [
        torch.full(shape, value, device=device).to(E4M3 if fp8 else dtype)
        for shape, value in (((2, 128, 64), 0.5), ((2, 64, 64), 2.0))
    ]
    for scale in problem.options.values():
        scale.fill_(1)
    problem = replace(problem, x=x, w_gate_up=weights[0], w_down=weights[1]).with_options(
        down_bias=torch.full((2, 64), 16384.0, device=device)
    )
    problem.expert_weights.fill_(1 / 16)
    out = torch.empty_like(x, dtype=FP16)
    each_operator(
        operators_of(problem, out=out),
        problem,
        lambda name: exact_fault(problem.run(backend=name, out=out.zero_()), 18432),
    )


@pytest.mark.parametrize("form", ["fp16", "fp8-fp16"])
@pytest.mark.parametrize("size", SORTS, ids=label)
def test_fp16_results_with_biases_and_unused_choices(device, size, form):
    problem = with_biases(layer(device, size, form))
    problem.expert_ids[::3, 0] = -1
    verify(problem)


@pytest.mark.parametrize("dtype", [BF16, E8M0], ids=label)
@pytest.mark.parametrize("interleaved", [False, True])
def test_narrow_block_scales(device, interleaved, dtype):
    problem = layer(device, (40, 3, 2, 384, 256), "fp8", interleaved=interleaved)
    verify(with_scales_in(problem, dtype))


@pytest.mark.parametrize("form", [*MAIN_FORMS, "fp32"])
def test_odd_sizes_with_no_padding(device, form):
    layouts = ("contiguous", "column_major")
    verify(layer(device, (13, 3, 2, 131, 67), form, layouts), out_layout="contiguous")


@pytest.mark.parametrize("form", ["bf16", "fp32"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_activations(device, activation, form):
    verify(layer(device, form=form, activation=activation))


@pytest.mark.parametrize("layouts", ["kk", "kn"])
@pytest.mark.parametrize("form", [*MAIN_FORMS, "fp32"])
def test_the_form_of_gpt_oss(device, form, layouts):
    """Its checkpoints hold the weights transposed, as in "kn"."""
    problem = with_biases(layer(device, form=form, layouts=layouts, **GPT_OSS))
    problem.x.mul_(5)  # So that the limit matters.
    verify(problem)


@pytest.mark.parametrize("form", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "options",
    [{"interleaved": True}, {"limit": 0.5}, {"silu_alpha": 3.0}, {"up_offset": -1.0}],
    ids=lambda options: next(iter(options)),
)
def test_each_option_alone(device, options, form):
    verify(layer(device, form=form, **options))


def test_fp8_rounds_where_separate_calls_would(device):
    problem = layer(device, (48, 1, 1, 256, 256), "fp8")
    problem.expert_weights.fill_(1)

    def project(rows, name):
        values, scale = tw.quantize(rows)
        matrix, scales = getattr(problem, f"w_{name}"), problem.options[f"{name}_scale"]
        return tw.gemm(values, matrix[0].T, a_scale=scale, b_scale=scales[0].T, out_dtype=BF16)

    gate, up = project(problem.x, "gate_up").chunk(2, dim=1)
    in_steps = project(torch.nn.functional.silu(gate) * up, "down")
    assert (problem.run() == in_steps).float().mean() > 0.8


@pytest.mark.parametrize("name", ["gate_up_bias", "down_bias"])
def test_each_bias_alone(device, name):
    verify(with_biases(layer(device), FP32).with_options(**{name: None}))


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_transposed_weights(device, form):
    verify(layer(device, form=form, layouts="kn"))


@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS)
def test_awkward_layouts(device, layout):
    problem = layer(device, layouts=(layout, layout))
    ids, weights = (guarded(tensor, layout) for tensor in problem.arguments[3:])
    verify(replace(problem, expert_ids=ids, expert_weights=weights), out_layout=layout)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP64, E4M3, E5M2], ids=label)
def test_types_of_routing(device, dtype):
    problem = layer(device)
    ids, weights = problem.expert_ids.long(), problem.expert_weights.to(dtype)
    verify(replace(problem, expert_ids=ids, expert_weights=weights))


@pytest.mark.parametrize("form", MAIN_FORMS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=label)
@pytest.mark.parametrize("size", SORTS, ids=label)
def test_ids_that_name_no_expert_add_nothing(device, size, index_dtype, form):
    problem = with_biases(layer(device, size, form))
    ids, limits = problem.expert_ids.to(index_dtype), torch.iinfo(index_dtype)
    sentinels = [-1, len(problem.w_down), limits.min, limits.max, limits.max // 2 + 2]
    ids[1:6, 0], ids[0], ids[-1] = ids.new_tensor(sentinels), -1, len(problem.w_down)
    problem.expert_weights[1:6, 0] = problem.x[0] = torch.nan
    verify(replace(problem, expert_ids=ids))


@pytest.mark.parametrize("form", MAIN_FORMS)
@pytest.mark.parametrize("size", SORTS, ids=label)
def test_no_id_names_an_expert(device, size, form):
    problem = with_biases(layer(device, size, form))
    problem.expert_ids.fill_(-1)
    verify(problem, known=0)


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_every_choice_is_one_expert_and_the_others_hold_nan(device, form):
    problem = layer(device, form=form)
    problem.expert_ids.fill_(1)
    for weights in (problem.w_gate_up, problem.w_down):
        bits(weights)[0] = bits(weights)[2:] = -1
    verify(problem)


@pytest.mark.parametrize("size", [(0, 4, 2, 64, 32), (5, 4, 0, 64, 32), (5, 0, 0, 64, 32)], ids=str)
def test_empty_tensors(device, size):
    verify(layer(device, size), known=0)


@needs_cuda_build
@pytest.mark.parametrize("form", MAIN_FORMS)
def test_an_h100_gives_one_token_to_the_two_products_alone(form):
    problem = layer("cpu", (1, 8, 8, 512, 256), form)
    choices = Inquiry(tw.moe, *problem.arguments, **problem.options).operators("90a")
    assert choices[0].name == "hopper.few_tokens"


@needs_cuda_build
@pytest.mark.parametrize("form", MAIN_FORMS)
def test_their_operator_comes_last_for_many_tokens(form):
    problem = layer("cpu", (17, 8, 8, 512, 256), form)
    choices = Inquiry(tw.moe, *problem.arguments, **problem.options).operators("90a")
    assert choices[-1].name == "hopper.few_tokens"


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_workspace_is_linear_in_the_tokens_and_holds_no_weights(device, form):
    def workspace(tokens, experts):
        problem = layer(device, (tokens, experts, 2, 256, 128), form)
        choices = tw.supported_operators(tw.moe, *problem.arguments, **problem.options)
        return choices[0].workspace_bytes

    fixed, a_token = 40 << 20, 2 * 4 * (2 * 256 + 128)
    assert workspace(1, sized(device, cpu=4, gpu=1024)) <= fixed
    assert 0 < workspace(20_000, 4) <= fixed + 20_000 * a_token
