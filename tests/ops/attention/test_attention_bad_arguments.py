"""A bad argument raises an error that names it, nothing is written, and the next call works."""

import inspect
import math

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP32, FP64, build
from harness import each_operator

from tilewright.testing import Expectation, Spec
from tilewright.testing.memory import bits, guards_intact, poisoned

# Each entry is an argument, a label, and the bad value or a function that makes it from q.
BAD_OPTIONS = [
    ("scale", "nan", math.nan),
    ("scale", "inf", math.inf),
    ("softcap", "negative", -1.0),
    ("softcap", "nan", math.nan),
    ("window", "below -1", (-2, 0)),
    ("window", "right below -1", (3, -7)),
    ("sinks", "short", lambda q: q.new_zeros(3)),
    ("sinks", "matrix", lambda q: q.new_zeros(4, 4)),
    ("sinks", "integer", lambda q: q.new_zeros(4, dtype=torch.int32)),
    ("alibi_slopes", "short", lambda q: q.new_zeros(3)),
    ("alibi_slopes", "other batch", lambda q: q.new_zeros(3, 4)),
    ("alibi_slopes", "bool", lambda q: q.new_zeros(4, dtype=torch.bool)),
    ("backend", "unknown", "abacus"),
]
WRONG_KINDS = [
    ("q", [1.0]),
    ("q", None),
    ("scale", "0.5"),
    ("softcap", "50"),
    ("window", 128),
    ("window", (1.5, 0)),
    ("sinks", [0.0] * 4),
    ("alibi_slopes", 0.5),
    ("causal", "no"),
    ("out", "here"),
    ("backend", 3),
]
# Here the function is given the argument's good value. "k" and "v" stand for the caches too.
SPOILED = [
    ("q", "rank", lambda tensor: tensor[0]),
    ("q", "scalar", lambda tensor: tensor.flatten()[0]),
    ("q", "integer", lambda tensor: tensor.int()),
    ("q", "fp64", lambda tensor: tensor.double()),
    ("k", "rank", lambda tensor: tensor[0]),
    ("k", "dim", lambda tensor: tensor[..., :32]),
    ("k", "type", lambda tensor: tensor.half()),
    ("v", "short", lambda tensor: tensor[1:]),
    ("v", "type", lambda tensor: tensor.float()),
    ("v", "meta", lambda tensor: tensor.to("meta")),
    ("out", "dim", lambda tensor: tensor[..., :32]),
    ("out", "short", lambda tensor: tensor[1:]),
    ("out", "type", lambda tensor: tensor.view(torch.float16)),
    ("out", "broadcast", lambda tensor: tensor[:1].expand_as(tensor)),
]
BAD_INDICES = [
    ("float", lambda tensor: tensor.float()),
    ("int16", lambda tensor: tensor.short()),
    ("rank", lambda tensor: tensor[None]),
    ("short", lambda tensor: tensor[1:]),
]


class Call:
    """A good call, with its arguments by name."""

    def __init__(self, kind, device, **fields):
        spec = Spec(**{"device": device, "dim": 64, "kv_heads": 2} | fields)
        self.problem = problem = build(kind, [(3, 20), (5, 30)], spec)
        self.names = list(inspect.signature(problem.call).parameters)[: 3 + len(problem.indices)]
        self.out = poisoned(problem.out_shape, BF16, device)
        values = (problem.q, problem.k, problem.v, *problem.indices)
        self.arguments = dict(zip(self.names, values, strict=True)) | problem.options
        self.arguments["out"] = self.out

    def refuses(self, error, pattern, **changes):
        with pytest.raises(error, match=rf"\b{pattern}\b"):
            self.problem.call(**self.arguments | changes)
        assert (bits(self.out) == -1).all()
        assert guards_intact(self.out)

    def refuses_then_works(self, error, name, value):
        self.refuses(error, name, **{name: value})
        expectation = Expectation(self.problem)
        each_operator([None], self.problem, lambda _: expectation.fault(self.problem.run()))


def cases(table):
    return [pytest.param(name, value, id=f"{name} {label}") for name, label, value in table]


@pytest.mark.parametrize(("name", "value"), cases(BAD_OPTIONS))
def test_bad_options(device, kind, name, value):
    call = Call(kind, device)
    call.refuses_then_works(ValueError, name, value(call.problem.q) if callable(value) else value)


@pytest.mark.parametrize(("name", "value"), WRONG_KINDS, ids=str)
def test_wrong_kinds_of_object(device, kind, name, value):
    Call(kind, device).refuses_then_works(TypeError, name, value)


@pytest.mark.parametrize(("name", "spoil"), cases(SPOILED))
def test_wrong_shapes_and_types(device, kind, name, spoil):
    call = Call(kind, device)
    name = dict(zip("qkv", call.names, strict=False)).get(name, name)
    call.refuses_then_works(ValueError, name, spoil(call.arguments[name]))


@pytest.mark.parametrize("spoil", [pytest.param(spoil, id=label) for label, spoil in BAD_INDICES])
def test_bad_index_tensors(device, ragged_kind, spoil):
    for name in Call(ragged_kind, device).names[4:]:
        call = Call(ragged_kind, device)
        call.refuses_then_works(ValueError, name, spoil(call.arguments[name]))


def test_the_message_says_what_was_given_and_what_is_needed(device, kind):
    call = Call(kind, device)
    name = call.names[1]
    for number in ("24", "64"):
        call.refuses(ValueError, number, **{name: call.arguments[name][..., :24]})


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"kv_heads": 3}, "heads"),
        ({"dim": 584, "value_dim": 64}, "576"),
        ({"value_dim": 520}, "512"),
    ],
    ids=str,
)
def test_sizes_past_the_limits(device, kind, fields, pattern):
    Call(kind, device, **fields).refuses(ValueError, pattern)


def test_an_output_that_is_also_an_input(device, kind):
    call = Call(kind, device)
    before = call.problem.q.clone()
    call.refuses(ValueError, "out", out=call.problem.q)
    assert torch.equal(call.problem.q, before)


@pytest.mark.parametrize(
    "shape", [(5, 29), (3, 1, 5, 30), (2, 2, 5, 30), (1, 2, 4, 5, 30)], ids=str
)
def test_masks_that_do_not_broadcast(device, shape):
    Call("dense", device).refuses_then_works(ValueError, "mask", torch.ones(shape, device=device))


def test_an_integer_mask(device):
    mask = torch.ones(5, 30, dtype=torch.int64, device=device)
    Call("dense", device).refuses_then_works(ValueError, "mask", mask)


@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_only_a_paged_call_mixes_fp8_with_other_types(device, kind):
    plain, fp8 = Call(kind, device), Call(kind, device, dtype=E4M3)
    plain.refuses(ValueError, "k", k=fp8.problem.k, v=fp8.problem.v)
    fp8.refuses_then_works(ValueError, "v", plain.problem.v)
    fp8.refuses_then_works(ValueError, "out", fp8.out.to(E4M3))


def test_e5m2_queries(device, kind):
    Call(kind, device, dtype=E5M2).refuses(ValueError, "q")


def test_bad_scales(device, kind):
    call = Call(kind, device)
    for name in ["q_scale", "k_scale", "v_scale", *["out_scale"] * (kind == "paged")]:
        for count, dtype in ((3, FP32), (2, FP64)):
            call.refuses(ValueError, name, **{name: torch.ones(count, dtype=dtype, device=device)})
        call.refuses(ValueError, name, **{name: math.nan})
        call.refuses_then_works(TypeError, name, "1")


@pytest.mark.paged
def test_bad_tree_masks(device):
    call, good = Call("paged", device), torch.ones(8, 5, dtype=torch.bool, device=device)
    for mask in (good[:7], good[:1], good[0], good[None], good.int()):
        call.refuses(ValueError, "tree_mask", tree_mask=mask)
    call.refuses_then_works(TypeError, "tree_mask", good.tolist())


def test_a_back_end_of_another_device(device, kind):
    other = "portable" if device.type == "cpu" else "cpu"
    Call(kind, device).refuses_then_works(ValueError, "backend", other)


@pytest.mark.gpu
def test_tensors_on_two_devices(kind):
    for name in [*Call(kind, "cuda").names[1:], "out"]:
        call = Call(kind, "cuda")
        call.refuses_then_works(ValueError, name, call.arguments[name].cpu())


def test_backward_raises(device, kind):
    problem = Call(kind, device).problem
    problem.q.requires_grad_()
    out = problem.run()
    assert Expectation(problem).fault(out) is None
    with pytest.raises(RuntimeError, match=r"(?i)forward|backward"):
        out.sum().backward()
