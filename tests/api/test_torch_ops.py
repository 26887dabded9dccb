"""The calls under torch's compiler, tracers and autograd give what they give eagerly."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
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


def feed_forward(x, weight, norm):
    options = {"norm_weight": norm, "norm_eps": 0.25, "norm_offset": 1.0}
    return (tw.gemm(x, weight.T, gated=True, activation="silu", **options),)


def accumulate(x, weight, out):
    return (tw.gemm(x, weight.T, c=out, beta=1.0, out=out) + 1,)


def grouped(x, weights, offsets):
    return (tw.grouped_gemm(x, weights.mT, offsets, out_dtype=torch.float32),)


def experts(x, w_gate_up, w_down, ids, shares):
    return (tw.moe(x, w_gate_up, w_down, ids, shares, limit=7.0, interleaved=True),)


def routed(x, logits, w_gate_up, w_down, norm):
    options = {"scoring": "sigmoid", "norm_weight": norm, "residual": x}
    return (tw.routed_moe(x, logits, w_gate_up, w_down, 2, **options),)


def round_to_fp8(x):
    values, scale = tw.quantize(x)
    return scale, values.view(torch.uint8)


def rounded_product(x, weight):
    values, scale = tw.gemm_quantize(x, weight.T, gated=True, activation="silu")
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
        rounded_product: (x, normal(400, 32)),
        feed_forward: (x, weights[0].clone(), normal(32)),
        routed: (x, normal(rows, 3), weights, normal(3, 32, 24), normal(32)),
    }[function]
    return [tensor.to(where) for tensor in tensors]


ATTENTION = [dense, varlen, paged, merge, into_out]
PRODUCTS = [linear, feed_forward, accumulate, grouped, experts, routed]
PRODUCTS += [round_to_fp8, rounded_product]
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


def test_the_schemas_that_saved_programs_rely_on_stay():
    assert tw.attention  # Looking a call up defines the operators.
    for line in (Path(__file__).parent / "data" / "schemas.txt").read_text().splitlines():
        name = line.removeprefix("tilewright::").partition("(")[0]
        schema = str(getattr(torch.ops.tilewright, name).default._schema)
        # Later parameters follow the released ones, and each has a default.
        assert re.sub(r"(, [^,=]+=[^,)]+)+\) ->", ") ->", schema) == line


def test_gemm_takes_the_arguments_of_a_saved_program():
    x, weight, _ = arguments(linear, 7)
    wanted = tw.gemm(x, weight.T)
    assert torch.ops.tilewright.gemm(x, weight.T, None, None, 1.0, 0.0, *[None] * 7).equal(wanted)


def test_a_gated_output_has_half_of_a_symbolic_width():
    graph = make_fx(lambda a, b: tw.gemm(a, b, gated=True) + 1, tracing_mode="symbolic")
    graph = graph(torch.ones(3, 5), torch.ones(5, 8))
    (result,) = graph.graph.output_node().args
    width = result.meta["val"].shape[1].node.expr
    assert width.subs(*width.free_symbols, 14) == 7
    assert graph(torch.ones(3, 5), torch.ones(5, 14)).equal(torch.full((3, 7), 26.0))


def test_an_operator_takes_a_scale_in_one_form_only():
    with Recorder() as recorder:
        linear(*arguments(linear, 7))
    ((operator, args),) = recorder.calls
    with pytest.raises(ValueError, match="b_scale and b_scale_value are both given"):
        operator(*args[:9], torch.ones(()), *args[10:])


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
@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_fx_tracing_records_the_call(function, mode, pre_dispatch):
    graph = make_fx(function, tracing_mode=mode, pre_dispatch=pre_dispatch)(*arguments(function, 7))
    assert "torch.ops.tilewright" in graph.code
    assert_same_as_eager(function, graph, 7)


@each_function
def test_a_function_mode_sees_the_call(function):
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    def watched(*inputs):
        with torch.device("cpu"), Watcher():
            return function(*inputs)

    assert_same_as_eager(function, watched, 7)
    assert sum(name.startswith("tilewright.") for name in seen) == 1


@each_function
def test_functionalize_gives_the_same_and_leaves_no_writes(function):
    functional = torch.func.functionalize(function)
    assert_same_as_eager(function, functional, 7)
    graph = make_fx(functional)(*arguments(function, 7))
    assert all("write_kv_cache" not in str(node.target) for node in graph.graph.nodes)
    assert_same_as_eager(function, graph, 7)


@pytest.mark.parametrize("transform", ["functionalize", "grad", "vmap"])
def test_a_transform_may_call_us_on_tensors_that_it_does_not_follow(transform):
    inputs = arguments(linear, 7)
    total = linear(*inputs)[0].float().sum()
    scaled = getattr(torch.func, transform)(lambda x: (x * linear(*inputs)[0].float().sum()).sum())
    assert scaled(torch.ones(1)) == total


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("function", [dense, varlen, paged, merge, linear, grouped, experts])
def test_vmap_gives_each_result(function):
    first, *rest = arguments(function, 7)
    got = torch.vmap(lambda x: function(x, *rest))(torch.stack([first, -first]))
    for index, x in enumerate((first, -first)):
        torch.testing.assert_close([each[index] for each in got], list(function(x, *rest)))


def through_duals(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


def jvp(function, x):
    return torch.func.jvp(function, (x,), (x,))


DERIVATIVES = {
    "duals": through_duals,
    "duals under no_grad": torch.no_grad()(through_duals),
    "jvp": jvp,
    "jvp of vmap": lambda function, x: jvp(torch.vmap(function), x[None]),
    "jvp of functionalize": lambda function, x: jvp(torch.func.functionalize(function), x),
    "linearize": torch.func.linearize,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore::DeprecationWarning")
@each_function
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_every_way_to_a_derivative_raises(function, derivative):
    first, *rest = arguments(function, 7)
    # Under a transform, torch itself may refuse the write before we see it.
    writes = function in (write, into_out, accumulate) and " of " in derivative
    with pytest.raises(RuntimeError, match=None if writes else "forward only"):
        DERIVATIVES[derivative](lambda x: function(x, *map(torch.clone, rest))[0], first)


def test_a_dual_level_leaves_other_tensors_alone():
    with forward_ad.dual_level():
        assert_same_as_eager(linear, linear, 7)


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


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
@pytest.mark.parametrize("batch", [1, 2])
def test_symbolic_outputs_are_laid_out_as_real_ones(order, batch):
    q = torch.empty_permuted((batch, 4, 10, 8), order).zero_()[:, :, ::2]
    for each in (q, q[:1].expand(3, -1, -1, -1)):
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            fake = mode.from_tensor(each, static_shapes=False)
            strides = tw.attention(fake, fake, fake[..., :3]).stride()
        assert tuple(map(int, strides)) == tw.attention(each, each, each[..., :3]).stride()


def test_sizes_may_depend_on_data():
    def chosen_rows(x, keep):
        rows = x[keep]
        q = rows.view(1, -1, 2, 16).transpose(1, 2)
        return tw.attention(q, q, q), tw.gemm(rows, x.T), *tw.quantize(rows.T, (128, -1))

    x = arguments(linear, 7)[0]
    graph = make_fx(chosen_rows, tracing_mode="symbolic")(x, x[:, 0] > 0)
    (fakes,) = graph.graph.output_node().args
    keep = torch.arange(7) > 1
    for fake, got, wanted in zip(fakes, graph(x, keep), chosen_rows(x, keep), strict=True):
        assert torch.equal(got.float(), wanted.float())
        innermost = max(axis for axis in range(got.dim()) if got.stride(axis) == 1)
        assert str(fake.meta["val"].stride(innermost)) == "1"


@each_function
@pytest.mark.parametrize(
    "setting",
    [torch.enable_grad, lambda: torch.device("cpu"), lambda: torch.autocast("cpu")],
    ids=["plain", "default device", "autocast"],
)
def test_eager_calls_avoid_the_dispatcher(function, setting):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with setting(), torch.profiler.profile(activities=activities) as profile:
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


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return lambda *x: torch.export.export(Model(), x).run_decompositions().module()(*x)


ROUTES = {
    "eager": lambda function: function,
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda function: torch.compile(function, dynamic=True, backend="aot_eager"),
    "exported": exported,
    "functionalized": torch.func.functionalize,
}
# Each gives k, v and their caches, from two rows of four values and a pool of such rows.
OVERLAPPING = {
    "one tensor": lambda k, v, pool: (k, v, pool, pool),
    "a view": lambda k, v, pool: (k, v, pool, pool[:]),
    "other values in K's columns": lambda k, v, pool: (k, v[..., :2], pool, pool[..., :2]),
}
APART = {
    "halves": lambda k, v, pool: (k[..., :2], v[..., 2:], pool[..., :2], pool[..., 2:]),
    "interleaved": lambda k, v, pool: (k[..., ::2], v[..., 1::2], pool[..., ::2], pool[..., 1::2]),
    "pages": lambda k, v, pool: (k, v, pool[:1], pool[1:]),
    "V is K's first columns": lambda k, v, pool: (k, k[..., :2], pool, pool[..., :2]),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("layout", OVERLAPPING | APART)
def test_caches_may_share_a_pool_but_no_element(route, layout):
    views = (OVERLAPPING | APART)[layout]
    k, v = torch.arange(1.0, 9).view(2, 1, 4), -torch.arange(1.0, 9).view(2, 1, 4)
    pool, wanted = torch.zeros(2, 2, 1, 4), torch.zeros(2, 2, 1, 4)

    def store(k, v, pool, slots):
        tw.write_kv_cache(*views(k, v, pool), slots)
        return pool + 0

    torch.compiler.reset()
    if layout in OVERLAPPING:
        with pytest.raises((ValueError, RuntimeError), match="k_cache overlaps v_cache"):
            ROUTES[route](store)(k, v, pool, torch.arange(2))
    else:
        ROUTES[route](store)(k, v, pool, torch.arange(2))
        keys, values, k_cache, v_cache = views(k, v, wanted)
        k_cache[0], v_cache[0] = keys, values
    assert torch.equal(pool, wanted)


@each_function
@pytest.mark.parametrize("recorded", [False, True])
def test_no_tensor_may_reach_past_its_storage(function, recorded):
    for index in range(len(arguments(function, 7))):
        inputs = arguments(function, 7)
        graph = make_fx(function)(*inputs) if recorded else function
        inputs[index] = torch.stack([inputs[index]] * 2)[1]
        inputs[index].untyped_storage().resize_(inputs[index].nbytes)
        if recorded and function in (into_out, accumulate) and index == len(inputs) - 1:
            continue  # The graph fills `out` with torch's own copy.
        with pytest.raises((ValueError, RuntimeError), match=r"storage|in memory"):
            graph(*inputs)


@each_function
def test_e8m0_is_only_for_block_scales(function):
    for index in range(len(arguments(function, 7))):
        inputs = arguments(function, 7)
        inputs[index] = torch.ones(inputs[index].shape).to(torch.float8_e8m0fnu)
        with pytest.raises(ValueError, match="has dtype float8_e8m0fnu, but must be"):
            function(*inputs)


def test_fake_block_scales_may_be_e8m0():
    with FakeTensorMode():
        a = torch.empty(128, 256, dtype=torch.float8_e4m3fn)
        scale = torch.empty(128, 2, dtype=torch.float8_e8m0fnu)
        assert tw.gemm(a, a.T, a_scale=scale).dtype == torch.bfloat16


# The arguments that a model under autocast may hold in fp32, where the other operands are bf16.
OPERANDS = {dense: 3, varlen: 3, paged: 1, linear: 2, grouped: 2, experts: 3}


@each_device
@pytest.mark.parametrize("route", ["eager", "compiled"])
@pytest.mark.parametrize("function", OPERANDS)
def test_autocast_lowers_the_operands(function, route, where):
    count = OPERANDS[function]
    torch.compiler.reset()
    for wide in ({0}, {count - 1}, range(count)):
        inputs = arguments(function, 7, where)
        mixed = [x.float() if index in wide else x for index, x in enumerate(inputs)]
        with torch.autocast(where, torch.bfloat16):
            got = ROUTES[route](function)(*mixed)
        torch.testing.assert_close(got, function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("function", "index"), [(write, 0), (write, 1), (merge, 0), (merge, 2)])
def test_autocast_promotes_what_is_only_moved_or_added(function, index):
    inputs = arguments(function, 7)
    inputs[index] = inputs[index].float()
    with torch.autocast("cpu"):
        got = function(*inputs)
    for each, wanted in zip(got, function(*arguments(function, 7)), strict=True):
        assert torch.equal(each.to(wanted.dtype), wanted)


def test_autocast_leaves_caches_fp8_and_given_outputs_alone():
    q, cache, *rest = arguments(paged, 7)
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    calls = [
        lambda: paged(q.float(), cache.float(), *rest),
        lambda: tw.gemm(x, x, out=torch.empty(4, 4)),
        lambda: tw.gemm(x, torch.nn.Parameter(x), out=torch.empty(4, 4)),
        lambda: tw.gemm(*[x.to(torch.float8_e4m3fn)] * 2),
        lambda: round_to_fp8(x),
    ]
    for call in calls:
        with torch.autocast("cpu", torch.float16):
            got = call()
        torch.testing.assert_close(got, call(), rtol=0, atol=0)


def test_discovery_follows_autocast():
    x, weight, _ = arguments(linear, 7)
    with torch.autocast("cpu"):
        found = tw.supported_operators(tw.gemm, x, weight.float().T)
    assert found == tw.supported_operators(tw.gemm, x, weight.T)


@pytest.mark.slow
def test_the_first_use_may_be_inside_a_compiled_function():
    program = """
import torch, tilewright as tw
q = torch.ones(1, 1, 2, 8)
attend = torch.compile(lambda q: tw.attention(q, q, q), fullgraph=True, backend="eager")
print(attend(q).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "16.0\n"
