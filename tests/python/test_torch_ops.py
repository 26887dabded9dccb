"""The calls under torch's compiler, tracers and autograd give what they give eagerly."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_device = pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)


def dense(q, k, v, mask, sinks):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return tw.attention(q, k, v, mask=mask, sinks=sinks, window=(3, 1), scale=0.5, return_lse=True)


def varlen(q, k, v, starts):
    return (tw.varlen_attention(q, k, v, starts, starts, causal=True, softcap=2.0),)


def paged(q, cache, starts, lens, table, k_scale):
    return tw.paged_attention(
        q, cache, cache[..., :8], starts, lens, table, k_scale=k_scale, v_scale=2, return_lse=True
    )


def write(k, v, k_cache, v_cache, slots):
    tw.write_kv_cache(k, v, k_cache, v_cache, slots, k_scale=0.5)
    return k_cache + 1, v_cache + 1


def merge(out_a, lse_a, out_b, lse_b):
    return tw.merge_attention(out_a, lse_a, out_b, lse_b)


def into_out(q, out):
    return (tw.attention(q, q, q, out=out) + 1,)


def linear(x, weight, bias):
    return (tw.gemm(x, weight.T, bias=bias, alpha=0.5, activation="gelu", b_scale=2.0),)


def accumulate(x, weight, out):
    return (tw.gemm(x, weight.T, c=out, beta=1.0, out=out) + 1,)


def grouped(x, weights, offsets):
    return (tw.grouped_gemm(x, weights.mT, offsets, out_dtype=torch.float32),)


def experts(x, w_gate_up, w_down, ids, shares):
    return (tw.moe(x, w_gate_up, w_down, ids, shares, limit=7.0, interleaved=True),)


def round_to_fp8(x):
    values, scale = tw.quantize(x)
    return scale, values.view(torch.uint8)


def arguments(function, rows, where="cpu"):
    generator = torch.Generator().manual_seed(rows)

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(dtype)

    starts, queries = torch.tensor([0, 2, rows]), normal(rows, 4, 16)
    lens, table = torch.tensor([5, rows]), torch.tensor([[2, 0], [1, 3]])
    k, v, cache = normal(rows, 2, 16), normal(rows, 2, 16), normal(4, 8, 2, 16)
    lse_a, lse_b = (normal(4, rows, dtype=torch.float32) for _ in range(2))
    batch = (normal(3, rows, 4, 16), normal(3, rows, 2, 16), normal(3, rows, 2, 24))
    x, weights, ids = normal(rows, 32), normal(3, 48, 32), torch.arange(2 * rows).view(-1, 2) % 4
    tensors = {
        dense: (*batch, normal(rows, rows) > 0, normal(4)),
        varlen: (queries, k, v, starts),
        paged: (queries, cache, starts, lens, table, torch.tensor([0.5, 0.25])),
        write: (k, v, cache, cache + 1, torch.arange(rows) - 1),
        merge: (queries, lse_a, normal(rows, 4, 16), lse_b),
        into_out: (batch[0], torch.zeros_like(batch[0])),
        linear: (x, normal(48, 32), normal(48)),
        accumulate: (x, normal(48, 32), normal(rows, 48)),
        grouped: (x, weights, starts),
        experts: (x, weights, normal(3, 32, 24), ids, normal(rows, 2)),
        round_to_fp8: (normal(rows, 200),),
    }[function]
    return [tensor.to(where) for tensor in tensors]


ATTENTION = [dense, varlen, paged, merge, into_out]
PRODUCTS = [linear, accumulate, grouped, experts, round_to_fp8]
each_function = pytest.mark.parametrize("function", [write, *ATTENTION, *PRODUCTS])


def assert_same_as_eager(function, stand_in, rows, where="cpu"):
    ours, theirs = arguments(function, rows, where), arguments(function, rows, where)
    got, wanted = stand_in(*ours), function(*theirs)
    torch.testing.assert_close([*got, *ours], [*wanted, *theirs], rtol=0, atol=0, check_stride=True)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilewright":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@each_device
@each_function
def test_opcheck(function, where):
    with Recorder() as recorder:
        function(*arguments(function, 7, where))
    ((operator, args),) = recorder.calls
    # opcheck copies its arguments with no gaps, so it is given them that way.
    args = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in args]
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.slow
@each_device
@each_function
def test_one_inductor_graph_serves_every_length(function, where):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    assert_same_as_eager(function, compiled, 7, where)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(function, compiled, 11, where)


@each_function
def test_fx_tracing_records_the_call(function):
    graph = make_fx(function)(*arguments(function, 7))
    assert "torch.ops.tilewright" in graph.code
    assert_same_as_eager(function, graph, 7)


def test_export_records_the_call():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, starts):
            return varlen(q, k, v, starts)

    rows = {0: torch.export.Dim("rows")}
    example = tuple(arguments(varlen, 7))
    program = torch.export.export(Model(), example, dynamic_shapes=(rows, rows, rows, None))
    assert_same_as_eager(varlen, program.module(), 11)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit tracer")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_tracing_records_the_call():
    assert_same_as_eager(varlen, torch.jit.trace(varlen, tuple(arguments(varlen, 7))), 11)


@each_function
def test_fake_tensors_get_the_real_shapes_and_strides(function):
    real = arguments(function, 7)
    with FakeTensorMode() as mode:
        fakes = function(*map(mode.from_tensor, real))
    for fake, wanted in zip(fakes, function(*real), strict=True):
        assert (fake.shape, fake.stride()) == (wanted.shape, wanted.stride())
        assert fake.dtype == wanted.dtype


@each_function
def test_eager_calls_avoid_the_dispatcher(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments(function, 7))
    names = {event.name.split("::")[0] for event in profile.events()}
    assert "aten" in names
    assert "tilewright" not in names


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", ATTENTION + PRODUCTS)
def test_forward_works_and_backward_raises(function, compiled):
    inputs = arguments(function, 7)
    inputs[0].requires_grad_()
    torch.compiler.reset()
    call = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    out = call(*inputs)[0]
    assert torch.equal(out, function(*arguments(function, 7))[0])
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


def test_keys_that_require_gradients_can_be_cached():
    assert_same_as_eager(write, lambda k, *rest: write(k.requires_grad_(), *rest), 7)


@pytest.mark.slow
def test_the_first_use_may_be_inside_a_compiled_function():
    program = """
import torch, tilewright as tw
q = torch.ones(1, 1, 2, 8)
attend = torch.compile(lambda q: tw.attention(q, q, q), fullgraph=True, backend="eager")
print(attend(q).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "16.0\n"
