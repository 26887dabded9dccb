"""The choice of operator, graphs, torch.compile, autocast, and inputs that are written late."""

from dataclasses import replace

import pytest
import torch
from cases import BF16
from harness import each_operator, needs_cuda_build, record
from late_inputs import late_writer

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.testing import Spec
from tilewright.testing.append_accuracy import AppendExpectation
from tilewright.testing.append_problem import append_problem
from tilewright.testing.memory import bits


def build(device, q_lens=(1, 3, 1), kv_lens=(900, 34, 300), seed=0, **keywords):
    spec = Spec(device=device, heads=8, kv_heads=2, dim=64, seed=seed)
    return append_problem(q_lens, kv_lens, spec, **{"norms": "qk"} | keywords)


def paged_inquiry(problem):
    return Inquiry(tw.paged_attention, problem.q.contiguous(), *problem.arguments[3:])


def test_only_a_transformed_q_is_copied():
    plain, turned = build("cpu", turned=0, norms="k"), build("cpu")
    for problem, copied in ((plain, 0), (turned, turned.q.numel() * 2)):
        size = tw.workspace_size(problem.call, *problem.arguments, **problem.options)
        assert size == paged_inquiry(problem).workspace_size() + copied


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(x, marks=needs_cuda_build) for x in ("80", "90a"))]
)
def test_a_prefill_has_the_operators_of_paged_attention(target):
    problem = build("cpu", [2048], [2048])
    wanted = [each.name for each in paged_inquiry(problem).operators(target)]
    found = Inquiry(problem.call, *problem.arguments, **problem.options).operators(target)
    assert found[0].name == wanted[0]
    assert [each.name for each in found if each.name in wanted] == wanted


def test_a_request_has_the_same_bits_in_any_batch(device):
    problem = build(device, [1] * 40 + [200], [700] * 40 + [300], batch_invariant=True)
    starts, lengths, table = problem.indices
    rows = {name: getattr(problem, name)[:1] for name in "qkv"}
    alone = replace(problem, indices=(starts[:2], lengths[:1], table[:1]), **rows)
    first = alone.run(positions=problem.options["positions"][:1])
    assert bits(problem.run()[:1]).equal(bits(first))


def test_steps_of_decode_follow_each_other(device):
    """Nothing waits between the calls, and each reads what the one before it stored."""
    problem = build(device, [24], [40])
    expectation, (starts, _, table) = AppendExpectation(problem), problem.indices
    starts, lengths = starts.new_tensor([0, 1]), torch.arange(17, 41, device=device)

    def check(name):
        expectation.restore_caches()
        out = torch.empty_like(problem.q)
        for token in range(24):
            own = slice(token, token + 1)
            step(own).run(backend=name, out=out[own])
        return expectation.fault(out)

    def step(own):
        rows = {name: getattr(problem, name)[own] for name in "qkv"}
        one = replace(problem, indices=(starts, lengths[own], table), **rows)
        return one.with_options(positions=problem.options["positions"][own])

    each_operator(step(slice(1)).operators(), problem, check)


def test_a_graph_reads_new_indices(device):
    problem = build(device, padding=1, pages=90)
    other = build(device, (3, 0, 1), (17, 5, 900), seed=1, padding=2, pages=90)
    first = [bits(tensor).clone() for tensor in problem.tensors()]

    def load(values):
        for tensor, value in zip(problem.tensors(), values, strict=True):
            bits(tensor).copy_(value)

    def check(name):
        load(first)
        replay = record(lambda: problem.run(backend=name, return_lse=True), device)
        replay()
        load(map(bits, other.tensors()))
        return AppendExpectation(problem).fault(*replay())

    each_operator(problem.operators(), problem, check)


def test_the_same_bits_every_time(device):
    problem = build(device)

    def check(name):
        outs = torch.stack([bits(problem.run(backend=name)) for _ in range(20)])
        return None if (outs == outs[0]).all() else "runs differ"

    each_operator(problem.operators(), problem, check)


@pytest.mark.gpu
@pytest.mark.parametrize("q_lens", [(1, 1, 1), (1, 3, 2)], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    "late",
    [
        "cu_seqlens_q",
        "kv_lens",
        "block_table",
        "positions",
        "q",
        "k",
        "v",
        "k_norm",
        "cos_sin",
        "k_cache",
    ],
)
def test_an_input_that_the_kernel_before_is_still_writing(late, q_lens):
    """Until the last moment, up to 128 of its words hold half of their true values."""
    write_late, problem = late_writer(), build("cuda", q_lens, (600, 34, 300))
    expectation, (starts, lengths, table) = AppendExpectation(problem), problem.indices
    tensors = {
        "cu_seqlens_q": starts,
        "kv_lens": lengths,
        "block_table": table.view(-1),
        "positions": problem.options["positions"],
        "k_norm": problem.options["k_norm"],
        "cos_sin": problem.options["cos_sin"][-1],
        "k_cache": problem.caches[0][int(table[1, 0]), :2].view(-1),
    } | {name: getattr(problem, name)[0, 0] for name in "qkv"}
    words = tensors[late].view(torch.int32)
    true = words.clone()

    def check(name):
        for _ in range(2):  # A first call may be too slow to start early.
            expectation.restore_caches()
            words.copy_(true // 2)
            write_late(words, true)
            result = problem.run(backend=name, return_lse=True)
        return expectation.fault(*result)

    each_operator(problem.operators(), problem, check)


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_one_projection_under_torch_compile(device, dynamic):
    def layer(qkv, k_cache, v_cache, indices, options):
        q, k, v = qkv.unflatten(1, (-1, 64)).split([8, 2, 2], dim=1)
        return tw.append_attention(q, k, v, k_cache, v_cache, *indices, return_lse=True, **options)

    problem = build(device, padding=1)
    expectation, qkv = AppendExpectation(problem), torch.cat(problem.arguments[:3], 1).flatten(1)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    result = compiled(qkv, *problem.caches, problem.indices, problem.options)
    assert expectation.fault(*result) is None


def test_under_autocast_the_new_tokens_take_the_type_of_the_cache(device):
    problem = build(device)
    expectation = AppendExpectation(problem)
    with torch.autocast(device.type, BF16):
        out = replace(problem, q=problem.q.float(), v=problem.v.float()).run()
    assert expectation.fault(out) is None
