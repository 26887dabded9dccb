"""Page sizes, pools, cache types and the mixes of rows that a serving engine's step holds."""

from dataclasses import replace

import pytest
import torch
from cases import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    TUNED_DIMS,
    WIDE_DIMS,
    build,
    label,
    normal,
    sized,
    spec_of,
    uniform,
)
from harness import verify

from tilewright.testing import Sample, Spec
from tilewright.testing.builders import POOLS

pytestmark = pytest.mark.paged

MIXES = {
    "decode": [(1, 1), (1, 15), (1, 16), (1, 17), (1, 700), (1, 0), (1, 256), (1, 2049)],
    "speculative": [(2, 2), (4, 700), (3, 129), (8, 64), (5, 1030), (16, 300)],
    "prefill": [(200, 200), (129, 463)],
    "mixed": [(1, 1328), (5, 18), (129, 463), (0, 40), (1, 33), (33, 33), (4, 600)],
}
SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")
FP8_TYPES = [(FP16, E4M3), (BF16, E4M3), (FP16, E5M2), (BF16, E5M2), (E4M3, E4M3), (E4M3, E5M2)]


def grouped(device, dims=(128, 128), **fields):
    return spec_of(device, dims, heads=sized(device, cpu=2, gpu=8), kv_heads=2, **fields)


def paged(lengths, spec, **options):
    return build("paged", lengths, spec, **{"causal": True} | options)


@pytest.mark.parametrize("dims", TUNED_DIMS + WIDE_DIMS, ids=label)
@pytest.mark.parametrize("mix", MIXES)
def test_mixes_of_rows(device, mix, dims):
    verify(paged(MIXES[mix], grouped(device, dims, dtype=FP16)))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_len", [193, 385])
def test_full_decode_tiles_split_finely(kv_len):
    """Just over three rounds of 64-row tiles make the most partial results."""
    verify(paged([(16, kv_len)] * 54, Spec(heads=32, kv_heads=8, device="cuda")))


def test_causal_is_the_default(device):
    verify(replace(paged(MIXES["mixed"], grouped(device)), options={}))


@pytest.mark.parametrize("mix", ["decode", "mixed"])
@pytest.mark.parametrize("page_size", [1, 3, 16, 32, 48, 64, 128, 256])
def test_page_sizes(device, page_size, mix):
    verify(paged(MIXES[mix], grouped(device), page_size=page_size))
    verify(paged(MIXES[mix], grouped(device, (64, 64)), page_size=page_size, window=(150, 0)))


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=label)
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("pool", POOLS)
def test_pools(device, pool, page_size, cache_dtype):
    options = {"pool": pool, "page_size": page_size, "cache_dtype": cache_dtype}
    verify(paged(MIXES["mixed"], grouped(device), **options))


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=label)
@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (64, 1), (128, 2), (16, 37)])
def test_latent_attention(device, heads, q_len, page_size, cache_dtype):
    spec = spec_of(device, (576, 512), heads=heads, kv_heads=1)
    lengths = [(q_len, sized(device, cpu=150, gpu=3000)), (1, 65), (q_len, 128)]
    verify(paged(lengths, spec, pool="latent", page_size=page_size, cache_dtype=cache_dtype))


@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize(("dtype", "cache_dtype"), FP8_TYPES, ids=label)
def test_latent_attention_over_each_fp8_type(device, dtype, cache_dtype, page_size):
    spec = spec_of(device, (576, 512), heads=16, kv_heads=1, dtype=dtype)
    options = {"k_scale": 0.7, "v_scale": 1.3, "cache_dtype": cache_dtype, "page_size": page_size}
    lengths = [(1, sized(device, cpu=130, gpu=2100)), (5, 70)]
    verify(paged(lengths, spec, pool="latent", window=(1500, 0), **options))


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (72, 40), (576, 512)], ids=label)
def test_a_few_long_requests_with_sinks_and_padding(dims):
    """Every GPU's kernels split these, and a sink must count once, and not in the padding."""
    device = torch.device("cuda")
    lengths = [(1, 20_000), (3, 300), (1, 0)]
    verify(paged(lengths, grouped(device, dims), sinks=normal([8], device) + 8, padding=2))


def test_wide_heads_on_one_kv_head(device):
    spec = spec_of(device, (512, 512), heads=64, kv_heads=1)
    verify(paged([(1, 700), (3, 130)], spec, sinks=normal([64], device), window=(511, 0)))


@pytest.mark.parametrize("dims", TUNED_DIMS[:3], ids=label)
@pytest.mark.parametrize(("dtype", "cache_dtype"), FP8_TYPES, ids=label)
def test_fp8_caches_with_all_four_scales(device, dtype, cache_dtype, dims):
    scales = {name: uniform([2], device, 0.3, 1.3, seed) for seed, name in enumerate(SCALES)}
    spec = grouped(device, dims, dtype=dtype)
    verify(paged(MIXES["mixed"], spec, cache_dtype=cache_dtype, **scales))


@pytest.mark.parametrize("dtype", [FP16, FP32, E4M3], ids=label)
@pytest.mark.parametrize("name", SCALES)
def test_each_scale_in_each_form(device, name, dtype):
    lengths = [(1, 900), (70, 140)]
    by_head = torch.tensor([0.5, 9.0, 1.75], device=device)[::2]
    by_request = uniform([2, 2], device, 0.3, 1.7)
    for scale in (0.375, by_head[0], by_head[1:], by_head, by_request, by_head.expand(2, 2)):
        verify(paged(lengths, grouped(device, (64, 64), dtype=dtype), **{name: scale}))


@pytest.mark.parametrize("out_scale", [0.01, 1e-5], ids=["in_range", "saturating"])
@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, BF16), *FP8_TYPES[::4]], ids=label)
def test_fp8_outputs(device, dtype, cache_dtype, out_dtype, out_scale):
    spec = grouped(device, dtype=dtype)
    problem = paged(MIXES["mixed"], spec, cache_dtype=cache_dtype, out_scale=out_scale, padding=3)
    verify(problem, out_dtype=out_dtype)


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "invariant"])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=label)
@pytest.mark.parametrize("q_len", [1, 4, 130])
def test_long_contexts_in_a_skewed_batch(device, q_len, cache_dtype, batch_invariant):
    longest = sized(device, cpu=6000, gpu=131_072)
    lengths = [(1, 300)] * 9 + [(q_len, longest)] + [(1, longest // 13)] * 3
    options = {"cache_dtype": cache_dtype, "batch_invariant": batch_invariant}
    problem = paged(lengths, grouped(device), **options)
    verify(problem, sample=Sample(rows=[0, 1, 2, 63, 64, -2, -1]))


@pytest.mark.parametrize("dims", TUNED_DIMS[:2], ids=label)
def test_a_full_step_of_decode_beside_a_prefill_chunk(device, dims):
    count, chunk = sized(device, cpu=(20, 150), gpu=(300, 1100))
    lengths = [(1, 1 + index * 37 % 900) for index in range(count)]
    lengths.insert(count // 2, (chunk, 3 * chunk))
    spec = spec_of(device, dims, heads=sized(device, cpu=4, gpu=16), kv_heads=4)
    verify(paged(lengths, spec))


def test_a_table_far_wider_than_its_requests(device):
    problem = paged(MIXES["mixed"], grouped(device))
    starts, kv_lens, table = problem.indices
    wide = torch.cat([table, table.new_full((len(table), 8192), -1)], dim=1)
    verify(replace(problem, indices=(starts, kv_lens, wide)))


def test_requests_that_share_pages(device):
    problem = paged([(1, 320), (70, 320), (3, 320)], Spec(device=device))
    problem.indices[2][1:, :10] = problem.indices[2][0, :10]
    verify(problem)
