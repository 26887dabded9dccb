"""A wrong argument is refused by name, before anything is written."""

import math

import pytest
import torch
from cases import E4M3, FP16
from refusals import arguments_of

import tilewright as tw
from tilewright.testing import Spec
from tilewright.testing.append_problem import append_problem
from tilewright.testing.memory import bits, poisoned


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda given: given["q"][0]),
        ("q", lambda given: given["q"].to(E4M3)),
        ("q", lambda given: given["q"][:, :3]),
        ("k", lambda given: given["k"][1:]),
        ("k", lambda given: given["k"][:, :1]),
        ("k", lambda given: given["k"].float()),
        ("k", lambda given: given["k_cache"][0, :4]),
        ("k", lambda given: given["out"][:, :2]),
        ("v", lambda given: given["v"][..., :32]),
        ("v", lambda given: given["v"].to(FP16)),
        ("k_cache", lambda given: given["k_cache"].to(FP16)),
        ("k_cache", lambda given: given["k_cache"][:1].expand_as(given["k_cache"])),
        ("v_cache", lambda given: given["k_cache"]),
        ("kv_lens", lambda given: given["kv_lens"][1:]),
        ("kv_lens", lambda given: given["k_cache"].view(torch.int32)[0, 0, 0, :2]),
        ("positions", lambda _: None),
        ("positions", lambda given: given["positions"][1:]),
        ("positions", lambda given: given["positions"].float()),
        ("cos_sin", lambda _: None),
        ("cos_sin", lambda given: given["cos_sin"][:, 1:]),
        ("cos_sin", lambda given: given["cos_sin"].repeat(1, 2)),
        ("cos_sin", lambda given: given["cos_sin"].int()),
        ("q_norm", lambda given: given["q"][0]),
        ("k_norm", lambda given: given["q"][0, 0].double()),
        ("k_norm", lambda given: given["v_cache"][0, 0, 0]),
        ("norm_eps", lambda _: -1.0),
        ("norm_eps", lambda _: math.nan),
        ("norm_offset", lambda _: 1.0),
        ("k_scale", lambda _: 0.0),
        ("v_scale", lambda given: given["cos_sin"][0, :3]),
        ("sinks", lambda given: given["k_cache"][0, 0, 0, :4]),
        ("softcap", lambda _: -1.0),
        ("out", lambda given: given["q"]),
        ("backend", lambda _: "nonsense"),
    ],
)
def test_a_wrong_argument(device, name, change):
    problem = append_problem([1, 3], [20, 5], Spec(device=device, kv_heads=2, dim=64))
    out = poisoned(problem.paged.out_shape, problem.q.dtype, device)
    given, tensors = arguments_of(problem) | {"out": out}, [out, *problem.tensors()]
    before = [bits(tensor).clone() for tensor in tensors]
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.append_attention(**given | {name: change(given)})
    assert all(map(torch.equal, map(bits, tensors), before))


def test_keys_need_queries(device):
    problem = append_problem([1], [20], Spec(device=device))
    with pytest.raises(ValueError, match="q has no heads"):
        tw.append_attention(problem.q[:, :0], *problem.arguments[1:])
