"""Requests whose block tables begin with the same pages. Hopper's planner reads those once."""

from dataclasses import replace

import pytest
import torch
from cases import E4M3, build, label, normal, sized, spec_of, uniform
from harness import each_operator, record, verify
from late_inputs import late_writer

from tilewright.testing import Expectation
from tilewright.testing.memory import bits

pytestmark = pytest.mark.paged


def sharing(device, requests, dims=(128, 128), *, spec=None, **options):
    """Each request is (q_len, kv_len, leader, keys): its first `keys` are in that one's pages."""
    heads = {"heads": sized(device, cpu=2, gpu=32), "kv_heads": sized(device, cpu=1, gpu=8)}
    spec = spec_of(device, dims, **heads | (spec or {}))
    problem = build("paged", [each[:2] for each in requests], spec, **{"causal": True} | options)
    table, page = problem.indices[2], problem.k.shape[1]
    for index, (_, _, leader, keys) in enumerate(requests):
        table[index, : keys // page] = table[leader, : keys // page].clone()
    return problem


def one_prefix(count, keys=2048):
    return [(1 + index % 2, keys + 2 + index * 7 % 300, 0, keys) for index in range(count)]


# Two prefixes in turn, a request that leaves one early, a prefill, an empty one and a stranger.
MIXED = [
    *((1, 2100 + index, index % 2, 2048 - 512 * (index % 2)) for index in range(20)),
    (1, 2000, 0, 700),
    (0, 2100, 0, 2048),
    (1, 2500, 22, 0),
    (3, 2049, 0, 2048),
    (70, 2200, 0, 2048),
]


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_several_prefixes_among_other_requests(device, page_size):
    verify(sharing(device, MIXED, page_size=page_size, padding=2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "spec", "options"),
    [
        ((64, 64), {"index_dtype": torch.int64}, {"softcap": 3.0, "causal": False}),
        ((256, 256), {}, {"page_size": 4096}),
        ((128, 128), {}, {"cache_dtype": E4M3, "k_scale": 0.5, "v_scale": 3.0}),
        ((128, 128), {"dtype": E4M3}, {}),
        ((576, 512), {"heads": 16, "kv_heads": 1}, {"pool": "latent", "page_size": 64}),
    ],
    ids=label,
)
def test_a_prefix_under_each_kind_of_kernel(dims, spec, options):
    device = torch.device("cuda")
    keys = 4096 if options.get("page_size") else 1024
    problem = sharing(device, one_prefix(24, keys), dims, spec=spec, **options)
    problem.options["sinks"] = normal([problem.heads], device) + 6
    verify(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["window", "alibi_slopes", "k_scale", "tree_mask"])
def test_options_that_set_the_rows_apart(option):
    device = torch.device("cuda")
    problem = sharing(device, one_prefix(24))
    problem.options[option] = {
        "window": (1000, 0),
        "alibi_slopes": uniform([32], device, 0.001, 0.01),
        "k_scale": uniform([24, 8], device, 0.3, 1.7),
        "tree_mask": normal([36, 2], device) > 0,
    }[option]
    verify(problem)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "q_len"), [(300, 1), (250, 16)], ids=["two_runs", "no_room"])
def test_many_members(count, q_len):
    requests = [(q_len, 1100 + index % 50, index // 100 * 100, 1024) for index in range(count)]
    verify(sharing(torch.device("cuda"), requests))


@pytest.mark.gpu
def test_a_prefix_is_found_on_hopper():
    """Its keys are then summed in another order than those of copies of its pages."""
    problem = sharing(torch.device("cuda"), one_prefix(32))
    names = [name for name in problem.operators() if name.startswith("hopper.rows")]
    if not names:
        pytest.skip("needs a Hopper GPU")
    starts, lengths, table = problem.indices
    own = torch.arange(table.numel(), device="cuda").view_as(table).to(table)
    k, v = (cache[table.flatten().long()] for cache in (problem.k, problem.v))
    copied = replace(problem, k=k, v=v, indices=(starts, lengths, own))

    def check(name):
        lses = (each.run(backend=name, return_lse=True)[1] for each in (problem, copied))
        return "nothing was shared" if torch.equal(*map(bits, lses)) else None

    each_operator(names, problem, check)


@pytest.mark.gpu
def test_a_graph_follows_tables_that_come_to_share_and_cease_to():
    device = torch.device("cuda")
    shared = sharing(device, one_prefix(24))
    apart = sharing(device, [(q, kv, 0, 0) for q, kv, _, _ in one_prefix(24)]).indices[2]
    table, write_late = shared.indices[2], late_writer()
    tables = [table.clone(), apart, table.clone()]
    wanted = torch.empty_like(table)

    def check(name):
        def step():
            write_late(table, wanted)
            return shared.run(backend=name, return_lse=True)

        wanted.copy_(apart)
        replay = record(step, device)
        for each in tables:
            wanted.copy_(each)
            result = replay()
            if fault := Expectation(shared).fault(*result):
                return fault
        return None

    each_operator(shared.operators(backend="hopper")[:3] or [None], shared, check)


@pytest.mark.gpu
def test_a_bad_page_in_a_prefix_spoils_only_its_members():
    requests = one_prefix(24)
    requests[5] = (1, 2100, 5, 0)
    problem = sharing(torch.device("cuda"), requests)
    members = torch.arange(24, device="cuda") != 5
    problem.indices[2][members, 3] = len(problem.k)
    spoilt = members.repeat_interleave(problem.indices[0].diff())

    def check(name):
        nan = problem.run(backend=name).isnan().flatten(1)
        return None if nan[spoilt].all() and not nan[~spoilt].any() else "other rows are NaN"

    each_operator(problem.operators(), problem, check)
