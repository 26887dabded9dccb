"""A norm, a routing, the experts and a residual in one call."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal, sized
from execution import check_replay, check_same_bits, check_threads
from harness import each_operator
from late_inputs import check_with_late
from not_finite import INF, NAN, check_rows
from product_cases import fill, operands, operators_of, term, verify, with_norm

import tilewright as tw
from tilewright.testing import ProductExpectation, routed_layer
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.trials import product_trial

GPT_OSS = {"interleaved": True, "limit": 1.5, "silu_alpha": 1.702, "up_offset": 1.0}
ROUTINGS = {
    "softmax": {},
    "unnormalised": {"renormalize": False, "routing_scale": 4.0},
    "sigmoid": {"scoring": "sigmoid", "routing_scale": 2.5},
    "sqrtsoftplus": {"scoring": "sqrtsoftplus"},
    "groups": {"groups": 8, "top_groups": 3},
    "sigmoid groups": {"scoring": "sigmoid", "groups": 4, "top_groups": 2},
}
each_type = pytest.mark.parametrize("types", ["bf16", "fp16"])


def layer(device, tokens=3, experts=8, top_k=2, sizes=(256, 128), types="bf16", **fields):
    spec = operands(device, types, fields.pop("layouts", ("contiguous", "column_major")), **fields)
    return routed_layer(tokens, experts, top_k, *sizes, spec)


def with_biases(problem):
    experts, hidden, width = problem.w_down.shape
    return problem.with_options(
        gate_up_bias=term(problem, (experts, 2 * width), problem.x.dtype),
        down_bias=term(problem, (experts, hidden), problem.x.dtype, seed=2),
    )


def with_residual(problem, dtype=None, layout="contiguous"):
    """It is small, so that it hides no error of the experts'."""
    values = normal(problem.x.shape, problem.x.device, dtype or problem.x.dtype, seed=5) / 4
    return problem.with_options(residual=guarded(values, layout))


def whole(problem):
    return with_residual(with_norm(with_biases(problem)))


def test_it_is_the_three_calls_and_a_sum():
    problem = with_biases(layer("cpu", types="fp32")).with_options(**GPT_OSS)
    x, logits, *weights = problem.arguments
    norm, bias = torch.rand(x.shape[1]), torch.rand(logits.shape[1])
    routing = {"scoring": "sigmoid", "renormalize": False, "groups": 4, "top_groups": 2}
    choices = tw.route(logits, 2, bias=bias, scale=2.5, **routing)
    options = {name: value for name, value in problem.options.items() if name != "top_k"}
    normed = tw.rms_norm(x, norm, eps=0.5, weight_offset=1.0)
    wanted = x + tw.moe(normed, *weights, *choices, **options)

    problem = problem.with_options(routing_bias=bias, routing_scale=2.5, residual=x, **routing)
    problem = problem.with_options(norm_weight=norm, norm_eps=0.5, norm_offset=1.0)
    assert problem.run().equal(wanted)
    assert ProductExpectation(problem).fault(wanted) is None
    changes = {"residual": None, "norm_weight": None, "routing_bias": -bias, "routing_scale": 2.49}
    for name, value in changes.items():
        assert ProductExpectation(problem.with_options(**{name: value})).fault(wanted)


@each_type
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 7, 8, 9, 70])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (60, 4), (128, 8), (256, 8)])
def test_tokens_and_experts(device, types, tokens, experts, top_k):
    sizes = sized(device, cpu=(128, 8), gpu=(512, 192))
    problem = layer(device, tokens, experts, top_k, sizes, types)
    verify(with_residual(with_norm(problem)), out_layout="contiguous")


@each_type
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize(
    "sizes", [(136, 8), (131, 67), (200, 520), (2048, 768), (2880, 360), (4096, 1408)], ids=label
)
def test_widths(device, types, tokens, sizes):
    if device.type == "cpu" and sizes[0] > 1000:
        sizes = (sizes[0] // 4, sizes[1] // 16)
    verify(whole(layer(device, tokens, 8, 3, sizes, types)), out_layout=None)


@each_type
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        GPT_OSS,
        {"interleaved": True},
        {"limit": 0.5},
        *({"activation": name} for name in (None, "relu", "gelu", "gelu_tanh")),
    ],
    ids=str,
)
def test_gates(device, types, tokens, biases, options):
    problem = layer(device, tokens, 8, 4, (192, 72), types).with_options(**options)
    verify(with_biases(problem) if biases else problem)


@pytest.mark.parametrize("logits_dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings(device, routing, biased, logits_dtype):
    experts = sized(device, cpu=32, gpu=256)
    problem = layer(device, 4, experts, 6, (128, 64)).with_options(**ROUTINGS[routing])
    problem = replace(problem, logits=guarded(problem.logits.to(logits_dtype)))
    bias = guarded(normal([experts], device, seed=6) / 8) if biased else None
    verify(problem.with_options(routing_bias=bias))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 1), (8, 8), (40, 33)])
def test_tied_logits_send_every_token_to_the_first_experts(device, experts, top_k):
    problem = layer(device, 8, experts, top_k, (128, 64))
    problem.logits.fill_(0.5)
    verify(problem)


def test_experts_that_are_not_chosen_may_hold_anything(device):
    problem = whole(layer(device, 4, 16))
    problem.logits[:, ::2] = -30
    for tensor in (problem.w_gate_up, problem.w_down, problem.options["down_bias"]):
        tensor[::2] = NAN
    verify(problem)


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=label)
def test_a_norm_and_a_residual_of_each_type(device, types, dtype):
    problem = with_norm(layer(device, types=types), dtype, norm_eps=0.5, norm_offset=1.0)
    verify(with_residual(problem, dtype))


@pytest.mark.parametrize("tokens", [2, 40])
def test_fp8_weights(device, tokens):
    verify(whole(layer(device, tokens, b_dtype=E4M3, scales=(None, "block"))))


@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS)
def test_awkward_layouts(device, layout):
    problem = with_norm(layer(device, sizes=(130, 70), layouts=(layout, layout)))
    problem = replace(problem, logits=guarded(problem.logits, layout))
    verify(with_residual(problem, layout=layout), out_layout=layout)


@each_type
@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_the_residual_may_be_x_or_out(device, types, tokens):
    problem = with_norm(layer(device, tokens, types=types))
    problem.x.div_(4)
    before = problem.x.clone()
    problem = problem.with_options(residual=problem.x)
    verify(problem)

    def residual_and_out():
        return dict.fromkeys(("residual", "out"), guarded(before))

    trial = replace(product_trial(problem), new_outputs=residual_and_out)
    each_operator(operators_of(problem, **residual_and_out()), trial, trial.fault)
    assert problem.x.equal(before)


@each_type
def test_the_residual_is_added_before_the_sum_is_rounded(device, types):
    problem = layer(device, 2, 2, 2, types=types)
    problem.logits.zero_()
    problem.w_down.zero_()
    results = problem.x.new_tensor([[2], [2.0**-11]]).repeat(1, problem.x.shape[1])
    residual = torch.full_like(problem.x, -1)
    verify(problem.with_options(down_bias=results, residual=residual), known=2.0**-12)


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=label)
def test_another_type_of_output(device, dtype):
    problem = whole(layer(device))
    expectation, out = ProductExpectation(problem), torch.empty_like(problem.x, dtype=dtype)

    def check(name):
        return expectation.fault(problem.run(backend=name, out=out.fill_(NAN)).to(BF16))

    each_operator(operators_of(problem, out=out), problem, check)


@pytest.mark.parametrize(("tokens", "sizes"), [(0, (64, 64)), (3, (0, 64)), (3, (64, 0))])
def test_empty_dimensions(device, tokens, sizes):
    verify(whole(layer(device, tokens, sizes=sizes)))


@pytest.mark.parametrize("tokens", [2, 8, 20])
@pytest.mark.parametrize(
    ("name", "value"), [("x", NAN), ("x", INF), ("logits", NAN), ("residual", NAN)]
)
def test_a_token_that_is_not_finite_shows_and_spares_the_others(device, tokens, name, value):
    problem = with_residual(with_norm(layer(device, tokens, 4)))
    tensor = (vars(problem) | problem.options)[name]
    check_rows(problem, lambda: fill(tensor[1, 3], value), 1)


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_replay_reads_new_inputs(device, tokens):
    check_replay(whole(layer(device, tokens)), layer(device, tokens, seed=7), device)


@pytest.mark.parametrize("tokens", [1, 8])
def test_the_same_bits_beside_a_busy_stream(device, tokens):
    check_same_bits(whole(layer(device, tokens, 16, 8)), device)


def test_threads_that_call_at_once(device):
    check_threads([whole(layer(device, tokens, seed=tokens)) for tokens in (1, 2, 8, 40)], device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "logits", "norm_weight", "residual", "w_gate_up", "w_down"])
def test_a_layer_goes_by_its_final_inputs(name):
    problem = whole(layer(torch.device("cuda"), 2, 8, 8, types="fp16"))
    tensor = (vars(problem) | problem.options)[name]
    start = tensor.as_strided([min(tensor.numel(), 256)], [1]).view(torch.int32)
    check_with_late(problem, start, ProductExpectation(problem).fault)


def test_a_back_end_can_be_named(device):
    problem = whole(layer(device, 40))
    backend = sized(device, cpu="cpu", gpu="portable")
    assert problem.operators(backend=backend) == [f"{backend}.steps"]
    assert ProductExpectation(problem).fault(problem.run(backend=backend)) is None
