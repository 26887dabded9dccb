"""On an H100, each call of a served model's decode step gets the kernel that fuses it."""

import pytest
import torch
from harness import needs_cuda_build

import tilewright as tw
from tilewright._discovery import Inquiry

pytestmark = needs_cuda_build


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def chosen(call, *arguments, **keywords):
    return Inquiry(call, *arguments, **keywords).operators("90a")[0].metadata.name


@pytest.mark.parametrize("tokens", [1, 7, 32, 64, 65, 4096])
@pytest.mark.parametrize(("hidden", "width"), [(896, 4864), (2048, 8192), (4096, 14336)])
def test_the_gemms_are_skinny_for_few_tokens(tokens, hidden, width):
    x, up, down = tensor(tokens, hidden), tensor(2 * width, hidden), tensor(hidden, width)
    names = (
        chosen(tw.gemm, x, up.T, gated=True, activation="silu", norm_weight=tensor(hidden)),
        chosen(tw.gemm, tensor(tokens, width), down.T, c=x),
    )
    assert [name.startswith("hopper.skinny") for name in names] == [tokens <= 64] * 2, names


def attention_for(requests, queries, keys, dim):
    qkv = tensor(requests * queries, 48, dim).split((32, 8, 8), dim=1)
    caches = [tensor(requests * keys // 16, 16, 8, dim) for _ in "kv"]
    shapes = ((requests + 1,), (requests,), (requests, keys // 16))
    indices = [tensor(*shape, dtype=torch.int32) for shape in shapes]
    return chosen(tw.append_attention, *qkv, *caches, *indices)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("requests", [1, 8, 32, 64])
def test_decode_attention_is_one_launch(requests, dim):
    assert attention_for(requests, 1, 2048, dim) == "hopper.decode"


@pytest.mark.parametrize(("requests", "queries", "keys"), [(1, 256, 4096), (32, 1, 131072)])
def test_a_prefill_or_a_wide_table_is_planned_on_the_device(requests, queries, keys):
    assert attention_for(requests, queries, keys, 128) != "hopper.decode"


@pytest.mark.parametrize(
    ("tokens", "name"),
    [(1, "hopper.few_tokens"), *((tokens, "hopper.fused") for tokens in (8, 32, 512, 4096))],
)
def test_experts_are_sorted_only_when_tokens_share_them(tokens, name):
    x, weights = tensor(tokens, 2048), (tensor(128, 1536, 2048), tensor(128, 2048, 768))
    options = {"norm_weight": tensor(2048), "residual": x}
    assert chosen(tw.routed_moe, x, tensor(tokens, 128), *weights, 8, **options) == name


@pytest.mark.parametrize(
    ("tokens", "name"),
    [(1, "few_tokens"), (8, "fused"), (128, "fused"), (1024, "fused"), (4096, "steps")],
)
def test_fp8_experts_are_one_launch_while_memory_sets_the_pace(tokens, name):
    shapes = {"gate_up": (128, 1536, 2048), "down": (128, 2048, 768)}
    weights = [tensor(*shape, dtype=torch.float8_e4m3fn) for shape in shapes.values()]
    scales = {
        f"{key}_scale": tensor(experts, n // 128, k // 128, dtype=torch.float32)
        for key, (experts, n, k) in shapes.items()
    }
    x, logits = tensor(tokens, 2048), tensor(tokens, 128)
    assert chosen(tw.routed_moe, x, logits, *weights, 8, **scales) == f"hopper.{name}"
