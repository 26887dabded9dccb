"""`rope` rounds fp64's answer once, in place, and touches nothing else."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal
from harness import record, verify_with_reference

import tilewright as tw
from tilewright.stress.dice import Dice
from tilewright.stress.rope_cases import rope
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, guarded
from tilewright.testing.rope import RopeExpectation, rope_table, rope_trial

ROWS = 50
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def inputs(device, dim=64, turned=None, dtype=BF16, tokens=9):
    """q, k, the positions and the table."""
    q, k = (normal((tokens, heads, dim), device, dtype, heads) for heads in (5, 2))
    positions = torch.arange(tokens, device=device) * 7 % ROWS
    return q, k, positions, rope_table(ROWS, turned or dim).to(device, FP32)


@pytest.mark.parametrize(
    ("interleaved", "wanted"), [(False, [1, -4, 3, 2, 5]), (True, [1, -3, 2, 4, 5])]
)
def test_known_values(device, interleaved, wanted):
    q = torch.arange(1.0, 6, device=device).view(1, 1, 5)
    table = q.new_tensor([[1, 1, 0, 0], [0, 1, 1, 0]])
    position = torch.ones(1, dtype=torch.int32, device=device)
    assert tw.rope(q, None, position, table, interleaved=interleaved, offset=1) is None
    assert q.flatten().tolist() == wanted


def test_it_is_what_llama_does():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q, k, positions, table = inputs("cpu", dtype=FP32)
    cos, sin = (half.repeat(1, 2) for half in table[positions].chunk(2, dim=1))
    wanted = llama.apply_rotary_pos_emb(q, k, cos, sin)
    tw.rope(q, k, positions, table)
    torch.testing.assert_close((q, k), wanted)


@both_pairings
@pytest.mark.parametrize(
    ("dim", "turned", "offset"),
    [
        (2, 2, 0),
        (128, 128, 0),
        (80, 20, 0),
        (192, 64, 128),
        (77, 38, 3),
        (512, 64, 448),
        (4200, 4200, 0),
    ],
)
def test_dims(device, dim, turned, offset, interleaved):
    verify_with_reference(
        rope_trial(*inputs(device, dim, turned), interleaved=interleaved, offset=offset)
    )


@both_pairings
@pytest.mark.parametrize("table_dtype", [FP16, BF16, FP32, torch.float64], ids=label)
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
def test_types(device, dtype, table_dtype, interleaved):
    q, k, positions, table = inputs(device, dtype=dtype)
    verify_with_reference(
        rope_trial(q, k, positions.int(), table.to(table_dtype), interleaved=interleaved)
    )


@pytest.mark.parametrize("layout", [*ALIGNED_LAYOUTS, *AWKWARD_LAYOUTS])
def test_any_layout(device, layout):
    q, k, positions, table = inputs(device)
    positions, table = guarded(positions, "every_other_column"), guarded(table, "column_major")
    verify_with_reference(rope_trial(q, k, positions, table, layout=layout))


@pytest.mark.parametrize("seed", range(20))
def test_random_cases(device, seed):
    verify_with_reference(rope(Dice(f"rope {seed}", device)))


def test_a_nan_reaches_only_its_pair(device):
    q, _, positions, table = inputs(device)
    q[1, 2, 3] = math.nan
    tw.rope(q, None, positions, table)
    assert q.isnan().nonzero().tolist() == [[1, 2, 3], [1, 2, 35]]


@pytest.mark.parametrize("wrong", [-1, ROWS, 2**32, -(2**63)])
def test_a_position_outside_the_table(device, wrong):
    q, k, positions, table = inputs(device, turned=32)
    both = torch.cat([q, k], dim=1)
    before, wanted = both.clone(), both.clone()
    tw.rope(wanted, None, positions, table)
    positions[4] = wrong
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"positions\[4\] is {wrong}"):
            tw.rope(both[:, :5], both[:, 5:], positions, table)
        wanted = before
    else:
        tw.rope(both[:, :5], both[:, 5:], positions, table)
        wanted[4, :, :32] = math.nan
    torch.testing.assert_close(both, wanted, rtol=0, atol=0, equal_nan=True)


def test_empty_tensors(device):
    tw.rope(*inputs(device, tokens=0))
    q, k, positions, table = inputs(device)
    before = q.clone()
    tw.rope(q, k, positions, table[:, :0])
    assert q.equal(before)
    verify_with_reference(rope_trial(q[:, :0], k, positions, table))


def test_a_graph_reads_new_positions(device):
    q, k, positions, table = inputs(device)
    turned = q.clone()
    replay = record(lambda: tw.rope(turned, k, positions, table), device)
    turned.copy_(q)
    positions.fill_(11)
    replay()
    assert RopeExpectation(q, positions, table).fault(turned) is None


@pytest.mark.parametrize("with_k", [False, True])
def test_views_of_one_projection_under_torch_compile(device, with_k):
    def layer(qkv, positions, table):
        qkv = qkv * 2
        q, k, _ = qkv.unflatten(1, (-1, 64)).split([4, 2, 2], dim=1)
        tw.rope(q, k if with_k else None, positions, table)
        return qkv

    _, _, positions, table = inputs(device)
    qkv = normal((9, 512), device, BF16, 0)
    out = layer(qkv, positions, table)
    assert out[:, 384:].equal(2 * qkv[:, 384:])
    assert RopeExpectation(2 * qkv[:, None, :64], positions, table).fault(out[:, None, :64]) is None
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert compiled(qkv, positions, table).equal(out)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda given: given["q"][0]),
        ("q", lambda given: given["q"].to(E4M3)),
        ("q", lambda given: given["q"][:, :1].expand(9, 5, 64)),
        ("k", lambda given: given["q"][:, 3:]),
        ("k", lambda given: given["k"][1:]),
        ("k", lambda given: given["k"][..., :32]),
        ("k", lambda given: given["k"].float()),
        ("positions", lambda given: given["positions"][1:]),
        ("positions", lambda given: given["positions"].float()),
        ("cos_sin", lambda given: given["cos_sin"][:, 1:]),
        ("cos_sin", lambda given: given["cos_sin"].repeat(1, 2)),
        ("cos_sin", lambda given: given["cos_sin"].int()),
        ("cos_sin", lambda given: given["q"][:, 0]),
        ("offset", lambda _: 1),
        ("offset", lambda _: -1),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, name, change):
    given = dict(zip(("q", "k", "positions", "cos_sin"), inputs(device), strict=True))
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.rope(**given | {name: change(given)})
    assert all(map(torch.equal, given.values(), inputs(device)))
