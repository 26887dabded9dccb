"""Packed weights under torch's compiler, tracers and autocast, and as a module's buffers."""

import pytest
import torch
from cases import BF16, FP32, normal
from schemes import checkpoint, fullest_schemes
from torch._subclasses import FakeTensorMode

import tilewright as tw
from tilewright.testing import Operands, expert_layer, gemm_problem, grouped_problem, routed_layer

PROBLEMS = {
    "gemm": lambda o: gemm_problem(3, 10, 64, o, gated=True, activation="silu"),
    "batch": lambda o: gemm_problem(3, 10, 64, o, batch=2, out_dtype=FP32),
    "grouped": lambda o: grouped_problem([1, 2], 10, 64, o),
    "moe": lambda o: expert_layer(3, 2, 1, 64, 96, o),
    "routed": lambda o: routed_layer(3, 2, 1, 64, 96, o),
}
each_call = pytest.mark.parametrize("build", PROBLEMS.values(), ids=PROBLEMS)


class Linear(torch.nn.Module):
    """As docs/weights.md has it."""

    def __init__(self, w):
        super().__init__()
        self.format, self.k, self.names = w.format, w.k, tuple(w.tensors())
        for name, tensor in w.tensors().items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x):
        tensors = {name: getattr(self, name) for name in self.names}
        return tw.gemm(x, tw.PackedWeights(self.format, self.k, **tensors))


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@each_call
@fullest_schemes
def test_compiled_calls_give_the_same_bits(scheme, build):
    problem = build(Operands(scheme=scheme))
    call, options = problem.call, problem.options
    compiled = torch.compile(
        lambda *args: call(*args, **options), fullgraph=True, backend="aot_eager"
    )
    assert compiled(*problem.arguments).equal(problem.run())


@each_call
@fullest_schemes
def test_fake_tensors(scheme, build):
    problem = build(Operands(scheme=scheme))
    with FakeTensorMode() as mode:
        fake = mode.from_tensor
        arguments = [fake(x) if torch.is_tensor(x) else x.map(fake) for x in problem.arguments]
        out = problem.call(*arguments, **problem.options)
        choices = tw.supported_operators(problem.call, *arguments, **problem.options)
    assert (out.shape, out.dtype) == (problem.out_shape, problem.out_dtype)
    assert [each.name for each in choices] == problem.operators()


@fullest_schemes
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_module_with_buffers_compiles_once_for_any_number_of_rows(scheme, backend):
    weights = tw.pack_weights(**vars(checkpoint((10, 96), scheme)))
    compiled = torch.compile(Linear(weights), fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in ((3, "default"), (7, "fail_on_recompile")):
        x = normal((rows, 96), "cpu", BF16)
        with torch.compiler.set_stance(stance):
            assert compiled(x).equal(tw.gemm(x, weights))


@fullest_schemes
def test_export(scheme):
    module, x = Linear(checkpoint((10, 96), scheme).pack()), normal((3, 96), "cpu", BF16)
    assert torch.export.export(module, (x,)).module()(x).equal(module(x))


def test_casting_a_module_spares_8_bit_scales():
    module, x = Linear(checkpoint((10, 96), "mxfp4").pack()), normal((3, 96), "cpu", BF16)
    assert module(x).equal(module.half()(x))


@fullest_schemes
def test_autocast_casts_only_x(scheme):
    problem = gemm_problem(3, 10, 64, Operands(dtype=FP32, scheme=scheme))
    with torch.autocast("cpu", BF16):
        out = problem.run()
    assert out.equal(tw.gemm(problem.a.to(BF16), problem.b))


def test_a_gradient_of_x_is_refused_only_when_it_is_asked_for():
    stored = checkpoint((10, 96), "int4-32")
    stored.scales.requires_grad_()
    weights, x = tw.pack_weights(**vars(stored)), normal((3, 96), "cpu", BF16)
    assert not tw.gemm(x, weights).requires_grad
    out = tw.gemm(x.requires_grad_(), weights)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()
