"""A cache write stores exactly the right bits in the named slots, and touches nothing else."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, build, label, normal, spec_of
from harness import record, verify, verify_trial

import tilewright as tw
from tilewright.testing import Spec
from tilewright.testing.builders import POOLS
from tilewright.testing.memory import AWKWARD_LAYOUTS, bits, guarded
from tilewright.testing.trials import cache_write_trial

pytestmark = pytest.mark.paged

PAGES = 12


def empty_pool(spec, **options):
    problem = build("paged", [(0, 0)], spec, pages=PAGES, **options)
    return problem.k, problem.v


def tokens_for(caches, dtype, count=30):
    device, page_size = caches[0].device, caches[0].shape[1]
    slots = torch.randperm(PAGES * page_size, generator=torch.Generator().manual_seed(0))[:count]
    slots[1::7] = -1
    shapes = [(len(slots), *cache.shape[2:]) for cache in caches]
    return *(normal(shape, device, dtype, seed) for seed, shape in enumerate(shapes)), slots.to(
        device
    )


def verify_write(k, v, slots, caches, **scales):
    verify_trial(cache_write_trial(k, v, slots, caches, **scales))


@pytest.mark.parametrize("cache_dtype", [FP16, BF16, FP32, E4M3, E5M2], ids=label)
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
def test_types_and_scales(device, dtype, cache_dtype):
    caches = empty_pool(Spec(device=device, heads=3), cache_dtype=cache_dtype)
    tokens = tokens_for(caches, dtype)
    verify_write(*tokens, caches)
    by_head = torch.tensor([0.3, 7.0, 0.011], device=device)
    verify_write(*tokens, caches, k_scale=0.37, v_scale=by_head)
    verify_write(*tokens, caches, k_scale=by_head, v_scale=by_head[:1])


@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2], ids=label)
def test_fp8_saturates(device, cache_dtype):
    caches = empty_pool(Spec(device=device), cache_dtype=cache_dtype)
    verify_write(*tokens_for(caches, BF16), caches, k_scale=1e-5, v_scale=1e3)


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("dims", [(128, 128), (192, 128), (33, 5), (576, 512)], ids=label)
@pytest.mark.parametrize("pool", POOLS[:-1])
def test_pools_and_dims(device, pool, dims, page_size):
    caches = empty_pool(spec_of(device, dims, heads=2), pool=pool, page_size=page_size)
    k, v, slots = tokens_for(caches, BF16)
    verify_write(k, v, slots.int(), caches)


@pytest.mark.parametrize("layout", ["padded", *AWKWARD_LAYOUTS])
def test_layouts(device, layout):
    caches = empty_pool(Spec(device=device))
    k, v, slots = tokens_for(caches, BF16)
    verify_write(guarded(k, layout), v, guarded(slots, "every_other_column"), caches)
    verify_write(k, v, slots, empty_pool(Spec(device=device, layouts=(layout,) * 3)))


@pytest.mark.parametrize("slot", [PAGES * 16, 2**31 - 1, 2**32 + 1])
def test_a_slot_past_the_pool(device, slot):
    caches = empty_pool(Spec(device=device))
    k, v, slots = tokens_for(caches, BF16)
    slots[-1] = slot
    if device.type == "cpu":
        with pytest.raises(ValueError, match="slots"):
            tw.write_kv_cache(k, v, *caches, slots)
        assert (bits(caches[0]) == -1).all()
    else:
        verify_write(k, v, slots, caches)


def test_no_tokens(device):
    caches = empty_pool(Spec(device=device))
    k, v, slots = tokens_for(caches, BF16, count=0)
    tw.write_kv_cache(k, v, *caches, slots)
    assert (bits(caches[0]) == -1).all()


def test_a_slot_past_two_billion_elements(device):
    pool = torch.empty(131_073, 16, 8, 128, dtype=BF16, device=device)
    pool[0], pool[-1] = 0, 0
    k = torch.full((1, 8, 64), 7.0, dtype=BF16, device=device)
    slot = torch.tensor([131_072 * 16 + 5], dtype=torch.int32, device=device)
    tw.write_kv_cache(k, k, pool[..., :64], pool[..., 64:], slot)
    assert pool[-1, 5].eq(7).all()
    assert (pool[0].sum(), pool[-1].sum()) == (0, 7 * 8 * 128)


def test_a_replayed_step_writes_then_attends(device):
    problem = build("paged", [(1, 700), (1, 33)], Spec(device=device), causal=True)
    k, v = (normal((2, 4, 128), device, BF16, seed) for seed in (1, 2))
    slots = torch.full((2,), -1, device=device)

    def step():
        tw.write_kv_cache(k, v, problem.k, problem.v, slots)
        return problem.run()

    replay = record(step, device)
    table = problem.indices[2]
    slots.copy_(torch.stack([table[0, 43] * 16 + 11, table[1, 2] * 16]))
    k.copy_(problem.q * 8)  # The new key then outweighs all others.
    torch.testing.assert_close(replay(), v)
    verify(problem)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("k_cache", lambda tensor: tensor[..., :64]),
        ("v", lambda tensor: tensor[1:]),
        ("v", lambda tensor: tensor.half()),
        ("v_cache", lambda tensor: tensor[1:]),
        ("k_cache", lambda tensor: tensor[0]),
        ("slots", lambda tensor: tensor[1:]),
        ("slots", lambda tensor: tensor.float()),
    ],
)
def test_arguments_that_do_not_match(device, name, spoil):
    caches = empty_pool(Spec(device=device))
    k, v, slots = tokens_for(caches, BF16)
    arguments = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "slots": slots}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.write_kv_cache(**arguments | {name: spoil(arguments[name])})
    assert all((bits(cache) == -1).all() for cache in caches)
