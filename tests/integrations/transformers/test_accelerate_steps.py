"""Forward passes of accelerated models, over each kind of cache and mask."""

import copy

import pytest
import torch
from accelerated import CACHE, KNOWN, assert_near, over, shared_twins, twins, work
from tiny_models import VOCABULARY, prompts
from transformers import DynamicCache, StaticCache, StaticSlidingWindowLayer

from tilewright.integrations.transformers import register

PADDINGS = {
    "none": ("1" * 20,) * 2,
    "left": ("1" * 20, "0" * 3 + "1" * 17),
    "holes": ("11011111110111011111", "01111001111111110111"),
}
# The windows are 6 keys. Chunks begin inside them, cross their end, and exceed them.
CHUNKS = ([4, 1, 3, 1, 1, 8, 1, 1], [9, 1, 1, 2, 1, 1, 1, 1, 1, 1, 1])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_chunks(model, cache, inputs, chunks, masked=True, whole_mask=False):
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    logits, start = [], 0
    for size in chunks:
        end = start + size
        given = (mask if whole_mask else mask[:, :end]) if masked else None
        logits.append(model(ids[:, start:end], attention_mask=given, **over(cache)).logits)
        start = end
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", KNOWN)
def test_each_cache_gives_eagers_logits(device, family, padding):
    model, eager = shared_twins(family, device)
    inputs = prompts(device, *PADDINGS[padding])
    real, wanted = inputs["attention_mask"].bool(), eager(**inputs).logits
    assert_near(model(**inputs, use_cache=False).logits[real], wanted[real])

    early = StaticCache(model.config, 20)
    heads = model.config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
    early.early_initialization(2, *heads, torch.float32, device)
    for cache, chunks, whole_mask in (
        (DynamicCache(config=model.config), CHUNKS[0], False),
        (DynamicCache(), CHUNKS[1], False),
        (StaticCache(model.config, 32), CHUNKS[0], False),
        (StaticCache(model.config, 20), CHUNKS[1], True),
        (early, CHUNKS[0], True),
    ):
        found = in_chunks(model, cache, inputs, chunks, padding != "none", whole_mask)
        assert_near(found[real], wanted[real])
        assert cache.get_seq_length() == 20


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_a_cache_passes_between_our_code_and_the_models(device, static, masked):
    model, eager = shared_twins("gemma2", device)
    inputs = prompts(device, *PADDINGS["holes" if masked else "none"])
    ids, mask = inputs.values()
    wanted = eager(**inputs).logits
    cache = StaticCache(model.config, 20) if static else DynamicCache(config=model.config)
    for first in (0, 1):
        start = 0
        for turn, size in enumerate([8, 1, 1, 3, 4, 1, 1] if first else [2, 1, 5, 1, 1, 2], first):
            end = start + size
            given = mask[:, :end] if masked else None
            found = (model, eager)[turn % 2](ids[:, start:end], given, **over(cache)).logits
            real = mask[:, start:end].bool()
            assert_near(found[real], wanted[:, start:end][real])
            cache, start = copy.deepcopy(cache), end
        cache = StaticCache(model.config, 20) if static else DynamicCache(config=model.config)


def test_a_static_cache_can_be_reset_and_reordered(device):
    model, eager = shared_twins("gpt_oss", device)
    inputs = prompts(device, *PADDINGS["left"])
    ids, mask = inputs.values()
    cache = StaticCache(model.config, 20)
    in_chunks(model, cache, inputs, CHUNKS[0])
    cache.reset()
    in_chunks(model, cache, inputs, [19])
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    found = model(ids.flip(0)[:, 19:], mask.flip(0), **over(cache)).logits
    assert_near(found, eager(**inputs).logits.flip(0)[:, 19:])


DENSE = ["gemm", "append_attention", "gemm", "gemm", "gemm"]
EXPERT = ["gemm", "append_attention", "gemm", "gemm", "routed_moe"]


@pytest.mark.parametrize(
    ("given", "kernels"),
    [("use_cache", 1), ("cache_position", 1), ("position_ids", 4), ("attention_mask", 9)],
)
@pytest.mark.parametrize(
    ("family", "layers"),
    [("llama", DENSE * 2), ("qwen2", DENSE * 2), ("qwen3_moe", DENSE + EXPERT)],
)
def test_a_decode_step_is_one_chain_of_our_calls(device, family, layers, given, kernels):
    model, _ = shared_twins(family, device)
    ids = torch.randint(VOCABULARY, (3, 9), device=device)
    cache = StaticCache(model.config, 16)
    values = {
        "use_cache": True,
        "cache_position": torch.full((1,), 8, device=device),
        "position_ids": torch.full((3, 1), 8, device=device),
        "attention_mask": torch.ones_like(ids),
    }
    given, token = {given: values[given]}, ids[:, 8:].contiguous()
    model(ids[:, :7], **over(cache))
    model(token, **given, **over(cache))
    with work() as seen:
        model(token, **given, **over(cache))
    chain = [*layers, "rms_norm", "gemm"]
    assert seen.order[-len(chain) :] == chain
    assert seen.order[0] == "torch.embedding"
    for_the_window = 15 if family == "qwen2" and "attention_mask" in given else 0
    assert len(seen.order[1 : -len(chain)]) == kernels + for_the_window


def test_a_compiled_step_can_follow_our_prefill(device):
    model, eager = shared_twins("mistral", device)
    ids, cache = torch.randint(VOCABULARY, (2, 5), device=device), StaticCache(model.config, 16)
    model(ids[:, :4], **over(cache))
    assert type(cache.layers[0]) is StaticSlidingWindowLayer
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_near(compiled(ids[:, 4:], **over(cache)).logits, eager(ids).logits[:, 4:])


@pytest.mark.parametrize("static", [False, True])
def test_a_prefill_is_the_same_chain(device, static):
    model, _ = shared_twins("qwen3", device)
    ids = torch.randint(VOCABULARY, (2, 9), device=device)
    with work() as seen:
        model(ids, **over(StaticCache(model.config, 16) if static else None))
    assert seen.order[seen.order.index("gemm") :].count("gemm") == 9
    assert [name for name in seen.order if name in seen.calls] == [*DENSE * 2, "rms_norm", "gemm"]
    if static:
        assert seen.order[-12:-2] == DENSE * 2


@pytest.mark.parametrize("masked", [False, True])
def test_a_static_step_never_waits_nor_reads_an_empty_row(device, masked):
    model, eager = shared_twins("qwen2", device)
    inputs = prompts(device, *PADDINGS["holes" if masked else "none"])
    ids, mask = inputs.values()
    cache = StaticCache(model.config, 64)
    with work() as seen:
        model(ids[:, :2], mask[:, :2] if masked else None, **over(cache))
        for layer in cache.layers:
            layer.keys[:, :, 2:] = layer.values[:, :, 2:] = torch.nan
        for end in range(3, 21):
            found = model(ids[:, end - 1 : end], mask if masked else None, **over(cache)).logits
    assert_near(found, eager(**inputs).logits[:, -1:])
    assert not {"torch._local_scalar_dense", "torch.nonzero", "torch.is_nonzero"} & {*seen.order}


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", KNOWN)
def test_a_captured_step_is_replayed_as_the_cache_fills(family, masked):
    device = torch.device("cuda")
    model, eager = shared_twins(family, device)
    inputs = prompts(device, *PADDINGS["holes" if masked else "none"])
    ids, mask = inputs.values()
    wanted, given = eager(**inputs).logits, mask if masked else None
    cache, token = StaticCache(model.config, 20), ids[:, 2:3].clone()
    model(ids[:, :2], given, **over(cache))
    model(token, given, **over(cache))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, given, **over(cache)).logits
    for at in range(3, 20):
        token.copy_(ids[:, at : at + 1])
        graph.replay()
        real = mask[:, at].bool()
        assert_near(logits[real, 0], wanted[real, at])
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("more", [1, 2])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_full_cache_gives_no_answer(device, family, more, masked):
    model, _ = shared_twins(family, device)
    ids, mask = prompts(device, "1111111", "1111111").values()
    cache = StaticCache(model.config, 5)
    with pytest.raises(ValueError, match="room for 5 tokens"):
        model(ids, **over(cache))
    model(ids[:, :5], **over(cache))
    step = {"input_ids": ids[:, :more], "attention_mask": mask if masked else None, **over(cache)}
    if device.type == "cuda":
        assert model(**step).logits.isnan().all()
    else:
        with pytest.raises(ValueError, match="room for 5 tokens and holds 5"):
            model(**step)
        assert cache.get_seq_length() == 5


def test_a_mask_that_ends_early_gives_no_answer(device):
    model, _ = shared_twins("llama", device)
    ids, mask = prompts(device, "111", "111").values()
    cache = StaticCache(model.config, 8)
    model(ids, mask, **over(cache))
    if device.type == "cuda":
        assert model(ids[:, :1], mask, **over(cache)).logits.isnan().all()
    else:
        with pytest.raises(ValueError, match="has 3 columns, but must cover all 4 tokens"):
            model(ids[:, :1], mask, **over(cache))


ROPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 4},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8,
    },
    "longrope": {
        "factor": 2.0,
        "short_factor": [1.0] * 32,
        "long_factor": [3.0] * 32,
        "original_max_position_embeddings": 8,
    },
}


@pytest.mark.parametrize("kind", ROPES)
def test_each_rope_past_the_models_longest_text(device, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    model, eager = twins("llama", device, rope_parameters=rope, max_position_embeddings=16)
    inputs = prompts(device, *PADDINGS["none"])
    found, wanted = (
        in_chunks(each, StaticCache(model.config, 20), inputs, CHUNKS[0], masked=False)
        for each in (model, eager)
    )
    assert_near(found, wanted)
    far = {
        "input_ids": inputs["input_ids"],
        "position_ids": torch.arange(500, 520).to(device)[None],
    }
    assert_near(model(**far).logits, eager(**far).logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_packed_texts_and_whole_masks(device, family, attention):
    model, eager = shared_twins(family, device, attention)
    ids = torch.randint(VOCABULARY, (1, 12), device=device)
    positions = torch.tensor([[*range(8), *range(4)]], device=device)
    hidden = (torch.rand(1, 1, 12, 12) < 0.5) & ~torch.eye(12, dtype=torch.bool)
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf).to(device)
    for given in ({"position_ids": positions, "use_cache": False}, {"attention_mask": mask}):
        with work() as seen:
            found = model(ids, **given).logits
        assert_near(found, eager(ids, **given).logits)
        assert seen.calls["attention"] == seen.calls["rope"] == 2


def test_texts_stay_parted_under_our_attention(device):
    register()
    model, eager = twins("qwen3", device, "tilewright")
    ids = torch.randint(VOCABULARY, (1, 12), device=device)
    positions = torch.tensor([[*range(8), *range(4)]], device=device)
    output = model(ids, position_ids=positions)
    assert_near(output.logits[:, 8:], eager(ids[:, 8:]).logits)
    assert output[CACHE].get_seq_length() == 12
    with work() as seen:
        model(ids)
    assert seen.calls["append_attention"] == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_sixteen_bits_are_as_close_as_eagers(device, family, dtype):
    model, eager = (each.to(dtype) for each in twins(family, device))
    inputs = prompts(device, *PADDINGS["none"])
    rounded = eager(**inputs).logits
    exact = eager.float()(**inputs).logits
    with work() as seen:
        found = in_chunks(model, StaticCache(model.config, 20), inputs, CHUNKS[1], masked=False)
    assert seen.calls["append_attention"] == 2 * len(CHUNKS[1])
    assert found.dtype == dtype
    assert (found - exact).norm() <= 2 * (rounded - exact).norm()
