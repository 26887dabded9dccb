"""vLLM's `fused_experts`, against a plain sum over each token's experts in fp64."""

import enum
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tilewright.integrations.vllm import fused_experts

EXPERTS, HIDDEN, WIDTH, TOKENS, TOP_K = 4, 256, 128, 21, 2


def gated(function):
    return lambda both: function(*both.chunk(2, dim=-1))


def swiglu(gate, up, limit, alpha, offset):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


DEFINITIONS = {
    "silu": gated(lambda gate, up: functional.silu(gate) * up),
    "gelu": gated(lambda gate, up: functional.gelu(gate) * up),
    "gelu_tanh": gated(lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
    "swigluoai": lambda both: swiglu(both[..., ::2], both[..., 1::2], 7, 1.702, 1),
    "swiglustep": gated(lambda gate, up: functional.silu(gate).clamp(max=7) * up.clamp(-7, 7)),
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "gelu_tanh_no_mul": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2_no_mul": lambda x: x.relu() ** 2,
}
MoEActivation = enum.Enum("MoEActivation", {name.upper(): name for name in DEFINITIONS})


def layer(device, dtype=torch.float32, rows=2 * WIDTH):
    shapes = ((TOKENS, HIDDEN), (EXPERTS, rows, HIDDEN), (EXPERTS, HIDDEN, WIDTH))
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K)
    return *(torch.randn(s, device=device).div(2).to(dtype) for s in shapes), weights, ids.int()


def exact(x, w1, w2, weights, ids, activate=DEFINITIONS["silu"], biases=None, on_input=False):
    x, w1, w2, weights = x.double(), w1.double(), w2.double(), weights.double()[..., None]
    first = torch.einsum("tkoi,ti->tko", w1[ids], x) * (weights if on_input else 1)
    hidden = activate(first + (biases[0][ids] if biases else 0))
    second = torch.einsum("tkoi,tki->tko", w2[ids], hidden) + (biases[1][ids] if biases else 0)
    return (second * (1 if on_input else weights)).sum(dim=1)


def error(found, wanted):
    return (found - wanted).norm() / wanted.norm()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.015)])
@pytest.mark.parametrize("activation", MoEActivation)
def test_activations_with_biases(device, activation, dtype, bound):
    data = layer(device, dtype, WIDTH if activation.value.endswith("_no_mul") else 2 * WIDTH)
    biases = [torch.randn_like(weight[..., 0]) for weight in data[1:3]]
    config = SimpleNamespace(w1_bias=biases[0], w2_bias=biases[1])
    found = fused_experts(*data, activation, quant_config=config)
    assert found.dtype == dtype
    assert error(found, exact(*data, DEFINITIONS[activation.value], biases)) < bound


def test_a_gates_settings(device):
    data = layer(device)
    config = SimpleNamespace(gemm1_clamp_limit=2.0, gemm1_alpha=1.5, gemm1_beta=0.5)
    wanted = exact(*data, gated(lambda gate, up: swiglu(gate, up, 2.0, 1.5, 0.5)))
    assert error(fused_experts(*data, "swigluoai_uninterleave", quant_config=config), wanted) < 1e-5


def test_router_weights_on_the_input(device):
    data = layer(device)
    assert error(fused_experts(*data, "silu", True), exact(*data, on_input=True)) < 1e-5


@pytest.mark.parametrize("activation", ["silu", "swiglustep"])
def test_ranks_with_expert_maps_add_up(device, activation):
    x, w1, w2, weights, ids = layer(device)
    wanted = exact(x, w1, w2, weights, ids, DEFINITIONS[activation])
    ids[0], weights[0], wanted[0] = -1, torch.nan, 0  # A padded token.
    total = 0
    for own, places in (([3, 0], [1, -1, -1, 0]), ([1, 2], [-1, 0, 1, -1])):
        expert_map = torch.tensor(places, dtype=torch.int32, device=device)
        total += fused_experts(x, w1[own], w2[own], weights, ids, activation, False, 4, expert_map)
    assert error(total, wanted) < 1e-5


def test_in_place_with_unsigned_ids(device):
    *data, ids = layer(device)
    wanted = exact(*data, ids)
    assert fused_experts(*data, ids.view(torch.uint32), inplace=True) is data[0]
    assert error(data[0], wanted) < 1e-5


@pytest.mark.parametrize(
    ("activation", "block", "settings"),
    [
        ("silu", (128, 128), {"block_shape": [128, 128]}),
        ("swiglustep", (128, 128), {"block_shape": [128, 128]}),
        ("gelu", (1, -1), {"per_act_token_quant": True}),
        ("swigluoai", (-1, -1), {}),
        ("silu", (-1, -1), {"a1_scale": 0.01, "a2_scale": 0.8}),
    ],
)
def test_fp8(device, products, activation, block, settings):
    x, w1, w2, weights, ids = layer(device, torch.bfloat16)
    sizes = torch.logspace(-0.5, 0, EXPERTS, device=device)[:, None, None]
    w1, w2 = w1 * sizes, w2 * sizes  # So that another expert's scale would show.
    (q1, s1), (q2, s2) = tw.quantize(w1, block), tw.quantize(w2, block)
    if block == (-1, -1):
        s1, s2 = s1.flatten(), s2.flatten()
    settings = {
        name: torch.tensor(value, device=device) if name.endswith("_scale") else value
        for name, value in settings.items()
    }
    config = SimpleNamespace(use_fp8_w8a8=True, w1_scale=s1, w2_scale=s2, **settings)
    found = fused_experts(x, q1, q2, weights, ids, activation, quant_config=config)
    assert found.dtype == torch.bfloat16
    assert error(found, exact(x, w1, w2, weights, ids, DEFINITIONS[activation])) < 0.1
    assert (products[0][0] == "moe") == (activation == "silu" and "block_shape" in settings)


def in_fp8(w1, w2, block, **settings):
    (q1, s1), (q2, s2) = tw.quantize(w1, block), tw.quantize(w2, block)
    return q1, q2, SimpleNamespace(use_fp8_w8a8=True, w1_scale=s1, w2_scale=s2, **settings)


@pytest.mark.parametrize("garbage", [3e6, torch.inf, torch.nan])
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("mark", [-1, EXPERTS, "another rank's"])
def test_unrouted_rows_do_not_set_a_shared_scale(device, mark, on_input, garbage):
    x, w1, w2, weights, ids = layer(device, torch.bfloat16)
    w1, w2, config = in_fp8(w1, w2, (-1, -1))
    given = {"quant_config": config, "apply_router_weight_on_input": on_input}
    if isinstance(mark, str):
        mark, given["expert_map"] = EXPERTS, torch.tensor([*range(EXPERTS), -1], device=device)
    ids[:2], x[:2] = mark, garbage
    ids[2, 0], weights[2, 0] = mark, garbage
    found = fused_experts(x, w1, w2, weights, ids, **given)
    weights[2, 0] = 0
    wanted = fused_experts(x[2:], w1, w2, weights[2:], ids[2:], **given)
    assert not found[:2].any()
    assert error(found[2:].float(), wanted.float()) < 0.01


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((128, 128), {"block_shape": [128, 128]}),
        ((1, -1), {"per_act_token_quant": True}),
        ((-1, -1), {}),
        ((-1, -1), {"a1_scale": 0.01, "a2_scale": 0.8}),
    ],
)
def test_fp8_does_not_hide_an_infinite_input(device, block, settings):
    x, w1, w2, weights, ids = layer(device, torch.bfloat16)
    scales = {
        name: torch.tensor(settings[name], device=device) for name in settings if "_scale" in name
    }
    q1, q2, config = in_fp8(w1, w2, block, **settings | scales)
    wanted = exact(x, w1, w2, weights, ids)
    x[0, 3] = torch.inf
    found = fused_experts(x, q1, q2, weights, ids, quant_config=config)
    assert not found[0].isfinite().any()
    assert error(found[1:], wanted[1:]) < 0.1


@pytest.mark.parametrize("activation", ["silu", "swiglustep"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_block_scales_of_other_types(device, dtype, activation):
    x, w1, w2, weights, ids = layer(device, torch.bfloat16)
    w1, w2, config = in_fp8(w1, w2, (128, 128), block_shape=[128, 128])
    stored = [scale.to(dtype) for scale in (config.w1_scale, config.w2_scale)]
    results = []
    for config.w1_scale, config.w2_scale in (stored, [scale.float() for scale in stored]):
        results.append(fused_experts(x, w1, w2, weights, ids, activation, quant_config=config))
    assert torch.equal(*results)


def test_scales_of_an_unknown_shape_are_not_reinterpreted():
    x, w1, w2, weights, ids = layer("cpu", torch.bfloat16)
    w1, w2, config = in_fp8(w1, w2, (1, -1))
    config.w1_scale = config.w1_scale[..., 0].T
    with pytest.raises(ValueError, match="w1_scale has shape"):
        fused_experts(x, w1, w2, weights, ids, quant_config=config)
    with pytest.raises(TypeError, match="as attributes"):
        fused_experts(*layer("cpu"), quant_config={"w1_bias": torch.ones(4, 256)})


@pytest.mark.parametrize(
    ("message", "keywords", "settings"),
    [
        ("activation is 'situ'", {"activation": "situ"}, {}),
        ("needs quant_config.gemm1_clamp_limit", {"activation": "swigluoai_uninterleave"}, {}),
        ("gemm1_alpha must be None", {"activation": "gelu"}, {"gemm1_alpha": 2.0}),
        ("gemm1_beta must be None", {}, {"gemm1_beta": 1.0}),
        ("gemm1_alpha must be None", {"activation": "swigluoai"}, {"gemm1_alpha": 2.0}),
        ("quant_config.w3_scale is a tensor", {}, {"w3_scale": torch.ones(4)}),
        ("ocp_mx_scheme", {}, {"ocp_mx_scheme": "w_mxfp4"}),
        ("the one quantisation", {}, {"weight_quant_dtype": "int4"}),
        ("global_num_experts is 8", {"global_num_experts": 8}, {}),
        ("no w1_bias", {"apply_router_weight_on_input": True}, {"w1_bias": torch.ones(4, 256)}),
        ("w1_zp", {}, {"w1_zp": torch.ones(1)}),
        ("the one quantisation", {}, {"w1_scale": torch.ones(4)}),
        ("the one quantisation", {}, {"quant_dtype": torch.int8}),
        ("needs w1 in float8_e4m3fn", {}, {"use_fp8_w8a8": True}),
    ],
)
def test_what_is_refused(message, keywords, settings):
    with pytest.raises(ValueError, match=message):
        fused_experts(*layer("cpu"), **keywords, quant_config=SimpleNamespace(**settings))
