"""`hopper.fused`: every height of tile, the ends of its tables, and what its workers wait for."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, E8M0, FP16, FP32, label
from execution import check_late_indices, check_replay, check_threads
from harness import each_operator, needs_cuda_build
from product_cases import operands, term, with_norm, with_scales_in

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.testing import expert_layer, routed_layer
from tilewright.testing.memory import bits, guarded
from tilewright.testing.trials import product_trial

FUSED = "hopper.fused"
BLOCKS = {"b_dtype": E4M3, "scales": (None, "block")}
FORMS = {"bf16": {}, "fp16": {"dtype": FP16}, "fp8": BLOCKS, "fp8-fp16": BLOCKS | {"dtype": FP16}}
each_form = pytest.mark.parametrize("form", FORMS)
each_loop = pytest.mark.parametrize("form", ["bf16", "fp8"])


def on_hopper(test):
    has_one = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return pytest.mark.gpu(pytest.mark.skipif(not has_one, reason="needs an sm_90 GPU")(test))


def layer(size, form, device="cuda", seed=0, **options):
    """The size is the tokens, the experts, top_k, the hidden size and an expert's width."""
    return expert_layer(*size, operands(device, seed=seed, **FORMS[form]), **options)


def with_biases(problem):
    shapes = {"gate_up_bias": problem.w_gate_up.shape[:2], "down_bias": problem.w_down.shape[:2]}
    return problem.with_options(**{k: term(problem, shape, BF16) for k, shape in shapes.items()})


def verify(problem, out_layout="pitched"):
    trial = product_trial(problem, out_layout)
    each_operator([FUSED], trial, trial.fault)


@on_hopper
@each_form
def test_experts_of_every_height(form):
    rows = torch.tensor([0, 1, *range(15, 170, 16), *range(16, 170, 16), 17, 161, 0, 333, 2700])
    ids = torch.arange(len(rows)).repeat_interleave(rows)
    problem = with_biases(layer((len(ids), len(rows), 1, 384, 256), form, limit=3.0))
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    problem.expert_ids[:, 0] = ids[order]
    verify(problem)


@on_hopper
@each_loop
@pytest.mark.parametrize(
    "size",
    [
        (1, 1, 1, 128, 128),
        (33, 1024, 32, 128, 128),
        (70, 257, 9, 256, 128),
        (7, 5, 3, 2176, 2176),
        (513, 33, 1, 640, 128),
        (9000, 64, 5, 640, 128),
    ],
    ids=label,
)
def test_sizes(size, form):
    verify(layer(size, form))


@on_hopper
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("sizes", [(8, 8), (264, 136), (520, 72)], ids=label)
def test_tiles_that_end_early(sizes, interleaved):
    verify(with_biases(layer((300, 3, 2, *sizes), "bf16", interleaved=interleaved)))


@on_hopper
@each_form
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=label)
@pytest.mark.parametrize("layout", ["contiguous", "column_major"])
def test_choices_that_repeat_or_name_no_expert(layout, index_dtype, form):
    problem = with_biases(layer((700, 9, 4, 256, 128), form))
    ids, limits = problem.expert_ids.to(index_dtype).clamp_(min=1), torch.iinfo(index_dtype)
    ids[::7] = 3
    ids[1:6, 0] = ids.new_tensor([-1, 9, limits.min, limits.max, limits.max // 2 + 2])
    ids[-1] = -1
    problem.expert_weights[1:6, 0] = problem.x[-1] = torch.nan
    for tensor in (problem.w_gate_up, problem.w_down, *problem.options.values()):
        bits(tensor)[0] = -1
    verify(replace(problem, expert_ids=guarded(ids, layout)), out_layout="column_major")


@on_hopper
@each_loop
def test_a_layer_none_of_whose_experts_is_here(form):
    problem = with_biases(layer((40, 4, 2, 256, 128), form))
    problem.expert_ids.fill_(4)
    assert not problem.run(backend=FUSED, out=torch.ones_like(problem.x)).any()


@on_hopper
@pytest.mark.parametrize("dtype", [BF16, E8M0], ids=label)
def test_narrow_block_scales(dtype):
    verify(with_scales_in(layer((40, 3, 2, 2304, 256), "fp8"), dtype))


@on_hopper
@each_form
def test_a_routed_layer_may_write_over_its_residual(form):
    problem = routed_layer(150, 16, 4, 384, 128, operands("cuda", **FORMS[form]))
    problem = with_norm(with_biases(problem)).with_options(residual=problem.x / 4)
    verify(problem)
    wanted = problem.run(backend=FUSED)
    assert problem.run(backend=FUSED, out=problem.options["residual"]).equal(wanted)


@on_hopper
@each_loop
def test_a_token_has_the_same_bits_in_any_batch(form):
    problem = layer((900, 8, 3, 512, 256), form)
    few = {name: getattr(problem, name)[400:405] for name in ("x", "expert_ids", "expert_weights")}
    assert replace(problem, **few).run(backend=FUSED).equal(problem.run(backend=FUSED)[400:405])


@on_hopper
@each_loop
def test_graphs_and_late_ids(form, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TEST_OPERATORS", FUSED)
    problem, other = (layer((600, 32, 4, 1024, 256), form, seed=seed) for seed in range(2))
    check_replay(problem, other, torch.device("cuda"))
    ids = problem.expert_ids.contiguous()
    check_late_indices(replace(problem, expert_ids=ids), ids, torch.device("cuda"))


@on_hopper
def test_launches_that_compete_for_the_sms():
    problems = [layer((64, 128, 8, 2048, 256), form) for form in FORMS]
    assert {problem.operators()[0] for problem in problems} == {FUSED}
    check_threads(problems, torch.device("cuda"))


@on_hopper
@each_loop
def test_a_few_sms_do_the_work_of_all(form):
    """Most CTAs then start only when all the tiles are done, and none may be waited for."""
    problem = layer((600, 32, 4, 512, 256), form)
    wanted = problem.run(backend=FUSED)
    out = torch.zeros_like(wanted)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=8)
    torch.cuda.synchronize()
    stream = context.Stream()
    with stream:
        problem.run(backend=FUSED, out=out)
    stream.synchronize()
    assert out.equal(wanted)


def choices_on_an_h100(problem):
    inquiry = Inquiry(tw.moe, *problem.arguments, **problem.options)
    return [choice.name for choice in inquiry.operators("90a")]


@needs_cuda_build
@pytest.mark.parametrize(
    ("sizes", "fields", "options"),
    [
        ((256, 128), {"dtype": FP32}, {}),
        ((256, 132), {}, {}),
        ((256, 128), {"layouts": "kn"}, {}),
        ((256, 192), BLOCKS, {}),
        ((256, 128), BLOCKS, {"interleaved": True}),
        ((256, 128), BLOCKS, {"weight_only": True}),
        ((256, 128), BLOCKS | {"b_dtype": E5M2}, {}),
    ],
    ids=["fp32", "odd width", "transposed", "half a block", "interleaved", "weight only", "e5m2"],
)
def test_it_leaves_other_layers_to_the_steps(sizes, fields, options):
    assert FUSED in choices_on_an_h100(layer((40, 4, 2, 256, 128), "fp8", "cpu"))
    names = choices_on_an_h100(expert_layer(40, 4, 2, *sizes, operands("cpu", **fields), **options))
    assert names
    assert FUSED not in names
