"""`tilewright.operators` finds what plain calls choose from, for any target, and runs it."""

import inspect
import pickle
import re
from dataclasses import fields, replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, normal
from harness import each_operator, needs_cuda_build, record
from product_cases import INT8, INT32, MAIN_TYPES, destination, operands
from torch._functorch import config as functorch_config
from torch._subclasses import FakeTensorMode

import tilewright as tw
import tilewright.operators as ops
from tilewright.testing import (
    ProductExpectation,
    Spec,
    dense_problem,
    expert_layer,
    gemm_problem,
    grouped_problem,
    packed_problem,
    paged_problem,
)

CLASSES = {
    tw.gemm: ops.GemmArguments,
    tw.grouped_gemm: ops.GroupedGemmArguments,
    tw.moe: ops.MoeArguments,
    tw.attention: ops.AttentionArguments,
    tw.varlen_attention: ops.VarlenAttentionArguments,
    tw.paged_attention: ops.PagedAttentionArguments,
}
each_call = pytest.mark.parametrize("call", CLASSES, ids=lambda call: call.__name__)
GPUS = [target for target in ops.TARGETS if target != "cpu"]


def build(call, device="cpu", rows=20):
    spec, stored = Spec(device=device, kv_heads=2), operands(device)
    return {
        tw.gemm: lambda: gemm_problem(rows, 136, 256, stored, alpha=0.5, activation="relu"),
        tw.grouped_gemm: lambda: grouped_problem([0, 1, rows - 1], 136, 256, stored),
        tw.moe: lambda: expert_layer(rows, 4, 2, 128, 64, stored, limit=0.5),
        tw.attention: lambda: dense_problem(2, rows, 50, spec, causal=True),
        tw.varlen_attention: lambda: packed_problem([1, rows - 1], [9, 50], spec, window=(7, 0)),
        tw.paged_attention: lambda: paged_problem([1, rows - 1], [9, rows + 30], spec),
    }[call]()


def arguments_of(problem):
    tensors = list(problem.arguments)
    if problem.call in (tw.gemm, tw.grouped_gemm):
        tensors[2:2] = [destination(problem), FP32]
    return CLASSES[problem.call](*tensors, **problem.options)


@pytest.fixture
def no_data_pointers():
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        yield


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(name, marks=needs_cuda_build) for name in ("90a", "100a"))]
)
def test_twelve_groups_need_twelve_offsets(target):
    args = ops.GroupedGemmArguments(
        A=torch.empty(1, 8192, 512, dtype=FP16),
        B=torch.empty(12, 128, 512, dtype=FP16).mT,
        out=torch.empty(1, 8192, 128),
        accumulator_type=FP32,
        offsets=torch.empty(13, dtype=INT32),
    )
    assert ops.get_operators(args, target_sm=target) == []
    assert ops.explain(args, target_sm=target) == [
        "offsets has shape [13], but must have shape [G] = [12]"
    ]
    args.offsets = args.offsets[:12]
    found = ops.get_operators(args, target_sm=target)
    fastest = {"cpu": "cpu", "90a": "hopper", "100a": "portable"}[target]
    assert found[0].metadata.backend == fastest


@needs_cuda_build
@each_call
def test_no_two_operators_share_a_name(call):
    names = [each.name for each in ops.get_operators(arguments_of(build(call)), target_sm="90a")]
    assert len(set(names)) == len(names) > 1


def fake_groups(device):
    with FakeTensorMode():
        a, b, out = (
            torch.empty(shape, dtype=FP16, device=device)
            for shape in ((256, 128), (2, 128, 512), (256, 512))
        )
        offsets = torch.empty(2, dtype=INT32, device=device)
        with pytest.raises(RuntimeError, match="data pointer"):
            a.data_ptr()
        return ops.GroupedGemmArguments(a, b, out, FP32, offsets)


@pytest.mark.usefixtures("no_data_pointers")
def test_an_artifact_from_fake_tensors_runs_on_real_ones(device):
    fake = fake_groups(device)
    with fake.A.fake_mode:
        operator = ops.get_operators(fake)[0]
        artifact = operator.compile(fake)

    # Small integers make every sum exact, in any order.
    a, b = (normal(x.shape, device).round().half() for x in (fake.A, fake.B))
    offsets = torch.tensor([128, 256], dtype=INT32, device=device)
    out = a.new_full((256, 512), torch.nan)
    operator.run(ops.GroupedGemmArguments(a, b, out, FP32, offsets), compiled_artifact=artifact)
    assert torch.equal(out, torch._grouped_mm(a, b, offsets))


@needs_cuda_build
@pytest.mark.usefixtures("no_data_pointers")
@pytest.mark.parametrize("target", GPUS)
def test_fake_cuda_tensors_compile_for_any_target(target):
    args = fake_groups("cuda")
    found = ops.get_operators(args, target_sm=target)
    backends = {each.metadata.backend for each in found if not each.metadata.never_run}
    assert backends == ({"hopper", "portable"} if target == "90a" else {"portable"})
    assert any('"90a"' in line for line in ops.explain(args, target)) == (target != "90a")
    for operator in found:
        assert operator.supports(args)
        assert not operator.supports(args, "cpu")
        assert operator.compile(args).operator_name == operator.name


@needs_cuda_build
@each_call
@pytest.mark.parametrize("target", ["80", "90a", "120"])
def test_support_does_not_depend_on_the_number_of_rows(call, target):
    found = [
        ops.get_operators(arguments_of(build(call, rows=rows)), target_sm=target)
        for rows in (0, 1, 20, 3000)
    ]
    assert found[0]
    assert all(set(each) == set(found[0]) for each in found)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_is_not_there_must_be_named():
    with FakeTensorMode():
        a, out = torch.empty(8, 8, device="cuda"), torch.empty(8, 8, device="cuda")
    with pytest.raises(RuntimeError, match="name a target"):
        ops.get_operators(ops.GemmArguments(a, a, out, FP32))


@each_call
def test_the_list_is_the_one_that_plain_calls_choose_from(device, call):
    problem = build(call, device)
    args = arguments_of(problem)
    found = ops.get_operators(args)
    choices = tw.supported_operators(call, *problem.arguments, **problem.options, out=args.out)
    assert [operator.metadata for operator in found] == [choice.metadata for choice in choices]
    assert [operator.get_workspace_size(args) for operator in found] == [
        choice.workspace_bytes for choice in choices
    ]
    if call is not tw.moe:  # Whose two products are free to differ in a plain call.
        first = found[0].run(args).clone()
        assert torch.equal(first, problem.run(out=args.out))


@each_call
def test_each_operator_runs_as_it_does_by_name(device, call):
    problem = build(call, device)
    args = arguments_of(problem)
    found = {operator.name: operator for operator in ops.get_operators(args)}

    def check(name):
        got = record(lambda: found[name].run(args), device)().clone()
        return None if torch.equal(got, problem.run(backend=name, out=args.out)) else "other bits"

    each_operator(list(found), problem, check)


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("grouped", [False, True])
def test_an_artifact_serves_other_numbers_of_rows(device, types, grouped):
    def problem_of(rows):
        if grouped:
            return grouped_problem([rows // 2, 0, rows - rows // 2], 136, 256, spec)
        return gemm_problem(rows, 136, 256, spec)

    spec = operands(device, types)
    example = arguments_of(problem_of(20))
    found = {operator.name: operator for operator in ops.get_operators(example)}
    others = [(problem, ProductExpectation(problem)) for problem in map(problem_of, (1, 300))]

    def check(name):
        artifact = pickle.loads(pickle.dumps(found[name].compile(example)))
        faults = (e.fault(found[name].run(arguments_of(p), artifact)) for p, e in others)
        return next(filter(None, faults), None)

    each_operator(list(found), others[0][0], check)


@each_call
def test_the_fields_are_the_plain_calls_parameters(call):
    parameters = inspect.signature(call).parameters
    given = {each.name.lower(): each.default for each in fields(CLASSES[call])}
    assert given.keys() - {"accumulator_type"} == parameters.keys() - {"backend", "out_dtype"}
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty and name in given.keys() - {"out"}:
            assert given[name] == parameter.default


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"accumulator_type": FP16},
            "accumulator_type is torch.float16, but must be torch.float32",
        ),
        ({"accumulator_type": INT32}, "accumulator_type is torch.int32"),
        ({"A": torch.empty(20, 256, dtype=INT8)}, "but must be torch.int32"),
        ({"A": torch.empty(20, 256, dtype=E4M3)}, "b has dtype bfloat16"),
        ({"A": torch.empty(20, 256, dtype=torch.uint8)}, "a has dtype torch.uint8"),
        ({"A": torch.empty((), dtype=BF16)}, "a has shape []"),
        ({"A": torch.empty(1, 1, 1, 20, 256, dtype=BF16)}, "a has 5 dimensions"),
        ({"B": torch.empty(255, 136, dtype=BF16)}, "must have K = 256 rows"),
        ({"out": torch.empty(20, 137)}, "out has shape [20, 137]"),
        ({"out": torch.empty(136).expand(20, 136)}, "out overlaps itself"),
        ({"activation": "tanh"}, 'activation is "tanh"'),
        ({"beta": 1}, "unless c is given"),
    ],
)
def test_wrong_arguments_find_nothing_and_are_explained(change, reason):
    good = arguments_of(build(tw.gemm))
    operator, args = ops.get_operators(good)[0], replace(good, **change)
    assert ops.get_operators(args) == []
    (line,) = ops.explain(args)
    assert reason in line
    assert not operator.supports(args)
    for method in (operator.compile, operator.get_workspace_size, operator.run):
        with pytest.raises(ValueError, match=re.escape(reason)):
            method(args)
    assert good.out.isnan().all()


@pytest.mark.parametrize("target", ["87", "103", "110", "120a", "121"])
def test_later_and_embedded_gpus_are_targets(target):
    assert target in ops.TARGETS
    assert ops.explain(arguments_of(build(tw.gemm)), target)


def test_a_given_c_is_added():
    a, c = torch.ones(2, 2), torch.full((2, 2), 10.0)
    args = ops.GemmArguments(a, a, torch.empty(2, 2), FP32, c=c)
    assert (ops.get_operators(args)[0].run(args) == 12).all()
    assert (tw.gemm(a, a, c=c) == 12).all()
    assert (tw.gemm(a, a, c=c.requires_grad_()) == 12).all()
    assert (tw.gemm(a, a, c=c, beta=0) == 2).all()


def test_int8_sums_in_int32():
    a, out = torch.full((4, 4), 100, dtype=INT8), torch.empty(4, 4, dtype=INT32)
    args = ops.GemmArguments(a, a, out, INT32)
    assert ops.get_operators(args)[0].run(args) is out
    assert (out == 40000).all()


def test_only_what_was_turned_down_is_explained():
    args = arguments_of(build(tw.gemm))
    lines = ops.explain(args)
    assert all("lacks the instruction set" in line for line in lines)
    assert not {line.split()[0] for line in lines} & {each.name for each in ops.get_operators(args)}


def test_a_filter_keeps_the_order():
    args = arguments_of(build(tw.gemm))
    first, *rest = ops.get_operators(args)
    assert ops.get_operators(args, lambda metadata: metadata != first.metadata) == rest


@pytest.mark.parametrize("ask", [ops.get_operators, ops.explain])
def test_a_question_that_is_put_wrongly_raises(ask):
    args = arguments_of(build(tw.gemm))
    for target in ("sm_90a", "75", ""):
        with pytest.raises(ValueError, match=r"target_sm is .* '90a'"):
            ask(args, target_sm=target)
    with pytest.raises(TypeError, match="target_sm"):
        ask(args, target_sm=90)
    with pytest.raises(TypeError, match="args must be"):
        ask(vars(args))
    with pytest.raises(TypeError, match=r"b must be a torch\.Tensor"):
        ask(replace(args, B=[[1.0]]))
    with pytest.raises(TypeError, match="accumulator_type"):
        ask(replace(args, accumulator_type="float32"))


def test_a_target_in_the_place_of_the_filter_is_pointed_out():
    with pytest.raises(TypeError, match="target_sm="):
        ops.get_operators(arguments_of(build(tw.gemm)), "90a")


def test_an_operator_keeps_to_its_own_operation_and_artifacts():
    dense, grouped = arguments_of(build(tw.gemm)), arguments_of(build(tw.grouped_gemm))
    operator, other = ops.get_operators(dense)[0], ops.get_operators(grouped)[0]
    assert operator.name == other.name
    assert not operator.supports(grouped)
    with pytest.raises(ValueError, match="args is for grouped_gemm, but must be for gemm"):
        operator.run(grouped)
    for artifact in (other.compile(grouped), ops.CompiledArtifact("gemm", "reference.fp64")):
        with pytest.raises(ValueError, match="compiled_artifact is of"):
            operator.run(dense, compiled_artifact=artifact)
    with pytest.raises(TypeError, match="compiled_artifact"):
        operator.run(dense, compiled_artifact=operator.name)
    assert dense.out.isnan().all()


def test_run_can_be_compiled():
    problem = build(tw.gemm)
    operator = ops.get_operators(arguments_of(problem))[0]

    def product(a, b):
        return operator.run(ops.GemmArguments(a, b, a.new_empty(20, 136), FP32))

    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*problem.arguments), product(*problem.arguments))
