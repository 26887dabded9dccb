"""On an H100, no combination in which a model is served falls back to a portable kernel."""

from collections import defaultdict
from functools import cache

import pytest
import torch
from harness import needs_cuda_build

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.bench import combinations

pytestmark = needs_cuda_build

META = torch.device("meta")


@cache
def tensor(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def paged_calls(shape):
    ((count, q_len, kv_len),) = shape.requests
    pages = -(-kv_len // shape.page)
    pool = count * pages, shape.page, shape.kv_heads
    value_dim = shape.value_dim or shape.dim
    k = tensor(*pool, shape.dim, dtype=shape.kv_dtype)
    v = torch.empty(*pool, value_dim, dtype=shape.kv_dtype, device=META)
    q = tensor(count * q_len, shape.heads, shape.dim, dtype=shape.dtype)
    indices = tensor(count + 1), tensor(count), tensor(count, pages)
    yield tw.paged_attention, q, k, k[..., :value_dim] if shape.pool == "latent" else v, *indices


def dense_calls(shape):
    """Without a mask, an engine makes the same call on packed requests."""
    q_len, kv_len = shape.lengths
    sizes = [
        (q_len, shape.heads, shape.dim),
        (kv_len, shape.kv_heads, shape.dim),
        (kv_len, shape.kv_heads, shape.value_dim or shape.dim),
    ]
    qkv = [tensor(shape.batch, *size, dtype=shape.dtype) for size in sizes]
    yield tw.attention, *(each.transpose(1, 2) for each in qkv)
    if not (shape.documents or shape.padding):
        starts = tensor(shape.batch + 1)
        yield tw.varlen_attention, *(each.flatten(0, 1) for each in qkv), starts, starts


def chosen(call, arguments, options):
    try:
        operators = Inquiry(call, *arguments, **options).operators("90a")
    except (TypeError, ValueError) as error:
        return f"refused: {error}"
    return operators[0].backend if operators else "no operator"


@cache
def served():
    return combinations.every(torch.device("cuda"))


@pytest.mark.parametrize("step", sorted({one.step for one in served()}))
def test_every_combination_gets_a_hopper_kernel(step):
    slow = defaultdict(list)
    for one in (one for one in served() if one.step == step):
        options = one.shape.options(META)
        for call, *arguments in (paged_calls if one.page else dense_calls)(one.shape):
            if (backend := chosen(call, arguments, options)) != "hopper":
                slow[call.__name__, one.model, backend].append(one.shape.name)
    assert not slow, "\n".join(
        f"{' '.join(where)}: {len(names)}, such as {names[0]}" for where, names in slow.items()
    )


def test_a_call_that_only_a_portable_kernel_takes_is_noticed():
    q = tensor(1, 8, 512, 128, dtype=torch.float32)
    assert chosen(tw.attention, (q, q, q), {}) == "portable"
