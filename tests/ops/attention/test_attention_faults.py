"""Faults that other attention libraries have shipped, each as a small input with a known answer."""

import math
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, assign, build, label, normal, ramp, set_first_column, sized
from harness import each_operator, operators_of, verify

from tilewright.testing import Expectation, Problem, Sample, Spec
from tilewright.testing.memory import bits, guarded


def test_causal_corner(device, kind):
    verify(ramp(kind, [(2, 5)], device, causal=True), rows=[1.5, 2])


def test_rows_that_see_nothing(device, kind):
    problem = ramp(kind, [(5, 2)], device, causal=True)
    assign(problem, "v", lambda index, _: 2 * index + 2)
    verify(problem, rows=[0, 0, 0, 2, 3])


def test_no_keys_at_all(device, kind):
    verify(build(kind, [(3, 0)], Spec(device=device)), rows=[0, 0, 0])


def test_no_keys_in_a_request(device, ragged_kind):
    problem = ramp(ragged_kind, [(1, 0), (2, 2), (1, 0), (2, 2)], device)
    verify(problem, rows=[0, 0.5, 0.5, 0, 0.5, 0.5])


def test_no_queries_in_a_request(device, ragged_kind):
    verify(ramp(ragged_kind, [(0, 0), (1, 3), (0, 0), (1, 5)], device), rows=[1, 2])


def test_window_edge(device, kind):
    verify(ramp(kind, [(300, 300)], device, window=(127, 0)), rows={127: 63.5, 299: 235.5})


@pytest.mark.parametrize("q_len", [1, 200])
@pytest.mark.parametrize("tail", [math.nan, math.inf])
def test_memory_past_the_last_key(device, kind, tail, q_len):
    problem = ramp(kind, [(q_len, 200)], device)
    for name in "kv":
        assign(problem, name, lambda index, old: old.masked_fill(index >= 13, tail))
    if kind == "dense":
        problem = replace(problem, k=problem.k[:, :, :13], v=problem.v[:, :, :13])
    else:
        problem.indices[1][-1] = 13
    verify(problem, rows={0: 6, q_len - 1: 6})


@pytest.mark.parametrize("q_len", [1, 200])
@pytest.mark.parametrize("tail", [math.nan, math.inf])
def test_a_neighbour_that_is_not_finite(device, kind, tail, q_len):
    problem = ramp(kind, [(q_len, 13)] * 3, device)
    for tensor in (problem.q, problem.k, problem.v):
        if kind == "paged" and tensor is not problem.q:
            tensor[problem.indices[2][::2, 0].long()] = tail
        else:
            tensor.unflatten(0, (3, -1))[::2] = tail
    verify(problem, sample=Sample(requests=[1]), rows={q_len: 6, 2 * q_len - 1: 6})


@pytest.mark.paged
@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_freed_pages_left_of_the_window(device, page_size):
    problem = ramp("paged", [(1, 300)], device, window=(127, 0), page_size=page_size)
    assert (problem.indices[2][0, : 172 // page_size] == -1).all()
    verify(problem, rows=[235.5])


@pytest.mark.paged
def test_the_table_is_not_read_past_its_end(device):
    """What follows the table names a page of NaN. Under compute-sanitizer, run the bare one."""
    problem = ramp("paged", [(1, 32)], device)
    verify(problem, rows=[15.5])
    starts, kv_lens, table = problem.indices
    unused = min(set(range(len(problem.k))) - set(table[0].tolist()))
    longer = torch.cat([table, table.new_full((1, 62), unused)], dim=1)
    verify(replace(problem, indices=(starts, kv_lens, longer[:, :2])), rows=[15.5])


def test_splits_that_are_empty(device, ragged_kind):
    problem = build(ragged_kind, [(1, 1), (1, 8192)], Spec(device=device, kv_heads=1))
    assign(problem, "v", lambda index, old: old.masked_fill(index == 0, 3))
    verify(problem, rows={0: 3})


@pytest.mark.parametrize("length", [1, 300])
def test_subtracting_the_maximum_leaves_no_residue(device, kind, length):
    problem = build(kind, [(length, length)], Spec(device=device, dim=64, heads=1))
    for name in "qkv":
        assign(problem, name, 133120.0)
    verify(problem, rows={0: 133120, length - 1: 133120})


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
def test_no_finite_number_stands_for_hidden(device, kind, dtype):
    problem = build(kind, [(1, 4)], Spec(device=device, dtype=dtype))
    assign(problem, "q", 128.0)
    assign(problem, "k", -128.0)
    assign(problem, "v", lambda index, _: index + 1)
    verify(problem, rows=[2.5])


@pytest.mark.parametrize("q_len", [1, 130])
@pytest.mark.parametrize("place", [0, 777, 1499])
def test_one_huge_logit(device, kind, place, q_len):
    problem = build(kind, [(q_len, 1500)], Spec(device=device, dtype=FP16, heads=1), scale=0.125)
    set_first_column(problem, "q", lambda row: row * 0 + 40.0)
    set_first_column(problem, "k", lambda key: (key == place) * 100.0)
    assign(problem, "v", lambda index, _: index + 1)
    verify(problem, rows={0: place + 1, q_len - 1: place + 1})


def test_softcap_does_not_overflow(device, kind):
    problem = build(kind, [(1, 2)], Spec(device=device), softcap=50.0, scale=1.0)
    assign(problem, "q", 0.0)
    set_first_column(problem, "q", lambda row: row + 100.0)
    set_first_column(problem, "k", lambda key: 100.0 - 200 * key)
    assign(problem, "v", lambda index, _: 2 * index + 1)
    verify(problem, rows=[1])


@pytest.mark.parametrize("dim", [72, 80, 96])
@pytest.mark.parametrize("heads", [(40, 8), (28, 4), (48, 1)], ids=label)
def test_each_head_reads_its_own_kv_head(device, kind, heads, dim):
    spec = Spec(device=device, heads=heads[0], kv_heads=heads[1], dim=dim)
    problem = build(kind, [(1, 70), (9, 40)], spec)
    assign(problem, "v", lambda *_: torch.arange(heads[1], device=device)[:, None])
    wanted = torch.arange(heads[0], device=device) // (heads[0] // heads[1])

    def check(name):
        out = problem.run(backend=name).movedim(1, -1).float()
        return None if torch.allclose(out, wanted.float(), rtol=2**-7) else "a head is misread"

    each_operator(operators_of(problem), problem, check)


@pytest.mark.paged
@pytest.mark.parametrize("lengths", [(1, 20), (1, 9000), (4, 900), (200, 300)], ids=label)
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=label)
def test_cache_scales_count_on_every_path(device, cache_dtype, lengths):
    spec = Spec(device=device, kv_heads=1, deviation=2)
    verify(build("paged", [lengths], spec, cache_dtype=cache_dtype, k_scale=0.25, v_scale=0.5))


@pytest.mark.paged
@pytest.mark.parametrize("place", [5, 131_000])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=label)
def test_a_needle_in_a_long_fp8_cache(device, dtype, place):
    """The needle weighs about as much as all the other keys together."""
    spec = Spec(device=device, heads=2, kv_heads=1, dtype=dtype, dim=sized(device, cpu=32, gpu=128))
    problem = build("paged", [(1, 131_072)], spec, cache_dtype=E4M3, scale=1 / 16)
    set_first_column(problem, "q", lambda row: row + 8.0)
    set_first_column(problem, "k", lambda key: (key == place) * 24.0)
    verify(problem)


@pytest.mark.paged
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=label)
def test_faint_keys_count_beside_a_loud_one_in_an_unsplit_prefill(device, dtype):
    """Each weighs 2^-19 of the loud one, whose value is 0, so they make all of the output."""
    keys = sized(device, cpu=2048, gpu=32_768)
    spec = Spec(device=device, heads=1, dtype=dtype)
    problem = build("paged", [(70, keys)], spec, cache_dtype=E4M3, scale=1.0, batch_invariant=True)
    assign(problem, "q", lambda _, old: old / 16)
    set_first_column(problem, "q", lambda row: row * 0 + 1.0)
    set_first_column(problem, "k", lambda key: (key == keys - 1) * 13.0)
    assign(problem, "v", lambda key, old: (old + 2) * (key != keys - 1))
    verify(problem)


@pytest.mark.paged
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (576, 512)], ids=label)
@pytest.mark.parametrize(("exponent", "step"), [(-30, 0), (30, 0), (0, 20)])
def test_bf16_queries_past_the_range_of_fp16_over_an_fp8_cache(device, dims, exponent, step):
    """With a step, every third row is so large that it sees one key, beside ordinary ones."""
    spec = Spec(device=device, heads=1, dim=dims[0], value_dim=dims[1])
    options = {"scale": 2.0**-exponent / 8, "pool": "latent", "cache_dtype": E4M3}
    problem = build("paged", [(70, 300), (1, 200)], spec, **options)
    assign(problem, "q", lambda row, old: old * 2.0 ** (exponent + step * (row % 3 == 1)))
    verify(problem, lse=step == 0)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_views_of_a_fused_projection_give_the_same_bits(device, causal):
    fused = guarded(normal((sized(device, cpu=300, gpu=2048), 1, 18, 64), device, BF16))
    views = Problem(*fused.permute(1, 2, 0, 3).split([16, 1, 1], dim=1), (), {"causal": causal})
    copies = replace(views, **{name: getattr(views, name).contiguous() for name in "qkv"})
    verify(views, sample=Sample.spread(views))

    def check(name):
        same = torch.equal(bits(views.run(backend=name)), bits(copies.run(backend=name)))
        return None if same else "views and copies give other bits"

    each_operator([None, *views.operators()], views, check)


@pytest.mark.paged
def test_a_page_past_two_billion_elements(device):
    problem = build("paged", [(1, 1), (70, 1)], Spec(device=device, heads=8))
    pool = torch.empty(131_073, 16, 8, 128, dtype=BF16, device=device)
    pool[0], pool[-1] = math.nan, 7
    problem.indices[2].fill_(131_072)
    verify(replace(problem, k=pool, v=pool), rows={0: 7, 70: 7})


@pytest.mark.parametrize("dimension", range(3))
def test_dense_offsets_past_two_billion_elements(device, dimension):
    """q, k, v and out lie side by side, with one dimension spread over 4 GiB."""
    problem = build("dense", [(130, 130)] * 3, Spec(device=device, heads=3, dim=64))
    shape = problem.q.shape
    strides = list(problem.q.stride())
    strides[dimension] = (2**31 // (shape[dimension] - 1) // 64 + 1) * 64
    part = problem.q.numel()
    memory = torch.empty(
        strides[dimension] * (shape[dimension] - 1) + 4 * part, dtype=BF16, device=device
    )
    q, k, v, out = (memory.as_strided(shape, strides, index * part) for index in range(4))
    spread = Problem(q.copy_(problem.q), k.copy_(problem.k), v.copy_(problem.v), (), {"out": out})
    expectation = Expectation(problem)

    def check(name):
        out.fill_(math.nan)
        return expectation.fault(spread.run(backend=name))

    each_operator(operators_of(spread), spread, check)


@pytest.mark.parametrize("shape", [(65_536, 1), (1, 65_536)], ids=label)
def test_grids_past_65535_blocks(device, kind, shape):
    batch, heads = shape
    q, k, v = (normal((batch, heads, 1, 64), device, BF16, seed) for seed in range(3))
    starts = torch.arange(batch + 1, dtype=torch.int32, device=device)
    problem = {
        "dense": Problem(q, k, v),
        "packed": Problem(q[:, :, 0], k[:, :, 0], v[:, :, 0], (starts, starts)),
        "paged": Problem(
            q[:, :, 0],
            k.transpose(1, 2),
            v.transpose(1, 2),
            (starts, starts.diff(), starts[:-1, None]),
        ),
    }[kind]

    def check(name):
        out = torch.full_like(problem.q, math.nan)
        wrong = int((problem.run(backend=name, out=out).view_as(v) != v).sum())
        return f"{wrong} elements differ from V" if wrong else None

    each_operator(problem.operators(), problem, check)


def alone(problem, number):
    """One request of a batch, as a problem of its own."""
    if problem.kind == "dense":
        return replace(problem, **{name: getattr(problem, name)[number, None] for name in "qkv"})
    q_start, q_len, kv_start, kv_len = problem.requests()[number]
    q, index = problem.q[q_start : q_start + q_len], problem.indices[0].new_tensor
    if problem.kind == "packed":
        k, v = (tensor[kv_start : kv_start + kv_len] for tensor in (problem.k, problem.v))
        return replace(problem, q=q, k=k, v=v, indices=(index([0, q_len]), index([0, kv_len])))
    table = problem.indices[2][number, None, : -(-kv_len // problem.k.shape[1])]
    return replace(problem, q=q, indices=(index([0, q_len]), index([kv_len]), table))


@pytest.mark.parametrize("lengths", [(1, 8192), (4, 3000), (150, 700)], ids=label)
def test_batch_invariant_bits(device, kind, lengths):
    mates = [(1, 300), (3, 10_000), (140, 200), (1, 17), (0, 0), (1, 2000), (1, 1)]
    mates *= sized(device, cpu=1, gpu=9)
    spec = Spec(device=device, heads=8, kv_heads=2, dim=sized(device, cpu=16, gpu=128))
    batch = build(kind, [*mates, lengths], spec, causal=True, batch_invariant=True)
    single = alone(batch, len(mates))
    verify(single)

    def check(name):
        out, lse = batch.run(backend=name, return_lse=True)
        own = (
            (out[-1:], lse[-1:]) if kind == "dense" else (out[-lengths[0] :], lse[:, -lengths[0] :])
        )
        same = all(map(torch.equal, own, single.run(backend=name, return_lse=True)))
        return None if same else "the request's bits depend on its batch"

    shared = [name for name in batch.operators() if name in single.operators()]
    each_operator([None, *shared], batch, check)
