"""Continuous batching gives each prompt the tokens that `eager` gives it alone."""

import pytest
import torch
from tiny_models import VOCABULARY, build
from transformers import ContinuousBatchingConfig, GenerationConfig

NEW_TOKENS = 8


def check_batching(device, family, **settings):
    if device.type == "cpu":
        pytest.importorskip("psutil", reason="transformers sizes a CPU cache with it")
    prompts = [torch.randint(2, VOCABULARY, (length,)).tolist() for length in (3, 21, 9, 1, 14)]
    prompts.append(prompts[1][:17])  # It shares whole pages with an earlier prompt.
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    # So few tokens in a batch split the prompts, and mix their pieces with decoding.
    batching = ContinuousBatchingConfig(
        block_size=8, num_blocks=64, max_batch_tokens=16, **settings
    )
    results = build(family, "paged|tilewright", device).generate_batch(prompts, greedy, batching)
    found = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    eager = build(family, "eager", device)
    for prompt in prompts:
        ids = torch.tensor([prompt], device=device)
        wanted = eager.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert found[tuple(prompt)] == wanted[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "gemma2", "gpt_oss"])
def test_generate_batch(device, calls, family):
    check_batching(device, family)
    caches = [arguments[1] for name, arguments, _ in calls if name == "paged_attention"]
    assert caches
    assert all(cache.shape[0] * cache.shape[1] >= 64 * 8 for cache in caches)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_batch_in_cuda_graphs(family):
    torch.manual_seed(0)
    check_batching(torch.device("cuda"), family, use_cuda_graph=True)


def test_an_ordinary_forward_names_the_right_implementation():
    with pytest.raises(ValueError, match='attn_implementation="tilewright"'):
        build("llama", "paged|tilewright", torch.device("cpu"))(torch.tensor([[3, 4]]))
