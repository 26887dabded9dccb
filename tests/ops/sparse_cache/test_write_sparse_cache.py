"""`write_sparse_cache` stores the bytes that the engines read, and no others."""

import math
import struct

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal
from harness import each_operator, record, verify_with_reference

import tilewright as tw
from tilewright.stress.dice import Dice
from tilewright.stress.sparse_cases import write_sparse_cache
from tilewright.testing.memory import AWKWARD_LAYOUTS
from tilewright.testing.sparse import sparse_write_trial
from tilewright.testing.sparse_caches import FORMATS, cache_of, decode, encode

each_layout = pytest.mark.parametrize("layout", FORMATS)


def empty_cache(layout, device, memory="contiguous", pages=3, page_size=6):
    return cache_of(
        torch.zeros(pages, page_size, FORMATS[layout].dim, device=device), layout, memory
    )


# For token 1 in a page of 3: where its codes, scales and rotary dims start, and the scales' bytes.
BY_HAND = {
    "v3.2": (656, 656 + 512, 656 + 528, struct.pack("<4f", 2**-8, 2**-7, 2**-6, 2**-5)),
    "v4": (576, 3 * 576 + 8, 576 + 448, bytes([119, 120, 121, 122, 123, 124, 125, 0])),
    "indexer": (128, 3 * 128 + 4, 0, struct.pack("<f", 2**-8)),
}


@each_layout
def test_known_bytes(device, layout):
    dim, coded, group, size = FORMATS[layout]
    key = torch.full((dim,), -2.0, device=device)
    key[:coded] = 1.75 * 2 ** (torch.arange(coded) // group)  # 448 times each group's scale.
    key[1] = -(2**-8)
    codes_at, scales_at, rotary_at, scales = BY_HAND[layout]
    wanted = bytearray(3 * size)
    wanted[codes_at : codes_at + coded] = b"\x7e\xb8" + b"\x7e" * (coded - 2)
    wanted[scales_at : scales_at + len(scales)] = scales
    wanted[rotary_at : rotary_at + 2 * (dim - coded)] = b"\x00\xc0" * (dim - coded)

    cache = torch.zeros(2, 3, 1, size, dtype=torch.uint8, device=device)
    slot = torch.tensor([4], device=device)
    tw.write_sparse_cache(key[None], cache, slot, layout=layout)
    assert bytes(cache.flatten().tolist()) == bytes(3 * size) + wanted
    assert torch.equal(decode(cache, layout, slot)[0], key.double())


@each_layout
@pytest.mark.parametrize("memory", ["contiguous", "padded_pages", "padded", *AWKWARD_LAYOUTS])
def test_any_strides(device, layout, memory):
    slots = torch.tensor([17, -1, 0, 7, 6], device=device)
    kv = normal((5, FORMATS[layout].dim), device, BF16, 0)
    verify_with_reference(
        sparse_write_trial(kv, empty_cache(layout, device, memory), slots, layout)
    )


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, E4M3], ids=label)
def test_a_plain_cache_rounds_and_saturates(device, dtype):
    cache = cache_of(torch.zeros(2, 4, 100, device=device).to(dtype), None)
    kv, slots = normal((3, 100), device, FP32, 0) * 300, torch.tensor([5, -1, 2], device=device)
    verify_with_reference(sparse_write_trial(kv, cache, slots, None))


@each_layout
def test_scales_at_their_edges(device, layout):
    above = torch.tensor(448.0).nextafter(torch.tensor(math.inf)).item()
    peaks = torch.tensor([0, 1e-30, 448 * 2**-13, above * 2**-13, 448, above, 3e38], device=device)
    kv = peaks[:, None] * torch.linspace(-1, 1, 64, device=device).repeat(FORMATS[layout].dim // 64)
    slots, cache = torch.arange(len(kv), device=device), empty_cache(layout, device)
    verify_with_reference(sparse_write_trial(kv, cache, slots, layout))
    errors = (decode(cache, layout, slots) - kv).abs()
    assert (errors <= kv.abs() / 16 + (peaks[:, None] / 448).clamp(min=1e-4) / 512).all()


@each_layout
def test_a_value_that_is_not_finite_spoils_only_itself(device, layout):
    kv = normal((1, FORMATS[layout].dim), device, FP32, 0)
    kv[0, [3, 70, 100]] = kv.new_tensor([math.nan, math.inf, -math.inf])
    slot, cache = torch.tensor([0], device=device), empty_cache(layout, device)
    wanted = decode(encode(kv[None], layout), layout, slot)
    assert wanted.isnan().sum() == 3
    trial = sparse_write_trial(kv, cache, slot, layout)

    def check(name):
        trial.run(name, trial.new_outputs())
        return None if decode(cache, layout, slot).allclose(wanted, 0, 0, True) else "differs"

    each_operator(trial.operators(), trial, check)


@pytest.mark.parametrize("seed", range(24))
def test_random_cases(device, seed):
    verify_with_reference(write_sparse_cache(Dice(f"write {seed}", device)))


def test_a_slot_past_the_pool(device):
    slots = torch.tensor([18, 2, 2**40 + 3], device=device)
    trial = sparse_write_trial(
        normal((3, 512), device, BF16, 0), empty_cache("v4", device), slots, "v4"
    )
    if device.type == "cuda":
        assert trial.fault() is None
    else:
        with pytest.raises(ValueError, match=r"slots\[0\] is 18"):
            trial.fault()


def test_in_a_graph_and_under_torch_compile(device):
    kv, slots = normal((4, 512), device, BF16, 0), torch.full((4,), -1, device=device)
    trial = sparse_write_trial(kv, empty_cache("v4", device), slots.cumsum(0) + 9, "v4")
    cache = trial.new_outputs()["cache"]

    def write(kv, cache, slots):
        tw.write_sparse_cache(kv, cache, slots, layout="v4")

    replay = record(lambda: write(kv, cache, slots), device)
    slots.copy_(trial.problem.options["slots"])
    replay()
    assert trial.judge(cache) is None
    cache = torch.full_like(cache, 255)
    torch.compile(write, backend="aot_eager", fullgraph=True, dynamic=True)(kv, cache, slots)
    assert trial.judge(cache) is None


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("kv", {"kv": torch.ones(2, 1, 512)}),
        ("kv", {"kv": torch.ones(2, 576)}),
        ("kv", {"kv": torch.ones(2, 512).to(E4M3)}),
        ("kv", {"kv": torch.ones(2, 512, dtype=torch.uint8)}),
        ("cache", {"cache": torch.ones(3, 4, 1, 656, dtype=torch.uint8)}),
        ("cache", {"cache": torch.ones(3, 4, 584, dtype=torch.uint8)}),
        ("cache", {"cache": torch.ones(3, 4, 1, 584)}),
        ("cache", {"cache": torch.ones(1, 4, 1, 584, dtype=torch.uint8).expand(3, -1, -1, -1)}),
        ("cache", {"cache": torch.ones(3, 4, 1, 512, dtype=torch.int8), "layout": None}),
        ("layout", {"layout": None}),
        ("layout", {"layout": "fp8_ds_mla"}),
        ("slots", {"slots": torch.arange(3)}),
        ("slots", {"slots": torch.ones(2)}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    cache = torch.zeros(3, 4, 1, 584, dtype=torch.uint8)
    good = {"kv": torch.ones(2, 512), "cache": cache, "slots": torch.arange(2), "layout": "v4"}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.write_sparse_cache(**good | change)
    assert not cache.any()
