"""Continuous batching gives each prompt the tokens that `eager` gives it alone."""

from importlib.util import find_spec
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from plain_attention import DIM, HEADS, KV_HEADS, assert_near, exact, normal, starts
from tiny_models import VOCABULARY, build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, ContinuousBatchingConfig, GenerationConfig

from tilewright.integrations.transformers import register

NEW_TOKENS = 8
CACHES_LATENTS = find_spec("transformers.generation.continuous_batching.cache_allocators")


def check_batching(device, family, name="tilewright", **settings):
    if device.type == "cpu":
        pytest.importorskip("psutil", reason="transformers sizes a CPU cache with it")
    prompts = [torch.randint(2, VOCABULARY, (length,)).tolist() for length in (3, 21, 9, 1, 14)]
    prompts.append(prompts[1][:17])  # It shares whole pages with an earlier prompt.
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    # So few tokens in a batch split the prompts, and mix their pieces with decoding.
    batching = ContinuousBatchingConfig(
        block_size=8, num_blocks=64, max_batch_tokens=16, **settings
    )
    results = build(family, name, device).generate_batch(prompts, greedy, batching)
    found = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    eager = build(family, "eager", device)
    for prompt in prompts:
        ids = torch.tensor([prompt], device=device)
        wanted = eager.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert found[tuple(prompt)] == wanted[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen3_moe", "gemma2", "gemma3_text", "gpt_oss"]
)
def test_generate_batch(device, calls, family):
    check_batching(device, family)
    caches = [arguments[1] for name, arguments, _ in calls if name == "paged_attention"]
    assert caches
    assert all(cache.shape[0] * cache.shape[1] >= 64 * 8 for cache in caches)
    # Only a batch's new tokens lie outside the cache.
    assert all(
        len(arguments[1]) <= 16 for name, arguments, _ in calls if name == "varlen_attention"
    )


@pytest.mark.filterwarnings("ignore:The `paged.` prefix")
def test_generate_batch_under_the_paged_name(device, calls):
    check_batching(device, "llama", "paged|tilewright")
    assert "paged_attention" in {name for name, _, _ in calls}


@pytest.mark.skipif(not CACHES_LATENTS, reason="this release's cache cannot hold DeepSeek")
def test_generate_batch_from_a_cache_of_latents(device, calls):
    check_batching(device, "deepseek_v3")
    assert calls


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_batch_in_cuda_graphs(family):
    torch.manual_seed(0)
    check_batching(torch.device("cuda"), family, use_cuda_graph=True)


class LargestData(TorchDispatchMode):
    """The most floats in any new tensor that an operator makes."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and not operator._schema.is_mutable:
            made = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
            self.size = max([self.size, *(x.numel() for x in made)])
        return result


def step_a_ring(device, window, steps, padding=0, dtype=torch.float32, **shaping):
    """Feeds one sliding layer's ring. A step gives each request's new tokens.

    Returns the largest tensor that the last step made, in floats.
    """
    register()
    totals = [sum(lengths) for lengths in zip(*steps, strict=True)]
    slots = len(totals) * window
    rings = torch.randperm(slots).view(-1, window).tolist()

    def read_slots(request, past, new):
        kept = range(max(past - window + 1, 0), past)
        return [rings[request][at % window] for at in kept] + [slots + 1] * new

    def write_slots(request, past, new):
        """Tokens that leave the window in the same step go to a spare slot."""
        kept = range(max(past, past + new - window), past + new)
        return [slots + 2] * (new - len(kept)) + [rings[request][at % window] for at in kept]

    memory = torch.full((2, slots + 3, KV_HEADS, DIM), torch.nan, dtype=dtype, device=device)
    cache = SimpleNamespace(
        key_cache=[memory[0]],
        value_cache=[memory[1]],
        sliding_windows=[window],
        layer_index_to_group_indices=[(0, 0)],
        sentinel_index=slots + 1,
    )
    heads = (HEADS, KV_HEADS, KV_HEADS)
    data = [[normal(device, total, count, DIM, dtype=dtype) for count in heads] for total in totals]
    done = [0] * len(totals)
    for lengths in steps:
        live = [(request, done[request], new) for request, new in enumerate(lengths) if new]
        reads = [read_slots(*each) for each in live]
        writes = [slot for each in live for slot in write_slots(*each)]
        tokens = [[x[past : past + new] for x in data[request]] for request, past, new in live]
        tokens.append([normal(device, padding, count, DIM, dtype=dtype) for count in heads])
        inputs = [torch.cat(x).transpose(0, 1)[None] for x in zip(*tokens, strict=True)]
        batch = {
            "cu_seq_lens_q": starts(device, [new for _, _, new in live] + [0] * padding),
            "cu_seq_lens_k": starts(device, [len(each) for each in reads] + [0] * padding),
            "max_seqlen_q": max(lengths) + padding,
            "max_seqlen_k": max(map(len, reads)) + padding,
            "read_index": [torch.tensor([*chain(*reads), *[slots] * padding], device=device)],
            "write_index": [torch.tensor(writes + [slots + 2] * padding, device=device)],
            "softcap": shaping.get("softcap"),
            "s_aux": shaping.get("sinks"),
        }
        attend = AttentionInterface()["paged|tilewright"]
        with LargestData() as largest:
            out, _ = attend(SimpleNamespace(layer_idx=0), *inputs, None, cache=cache, **batch)
        wanted = []
        for request, past, new in live:
            done[request] += new
            q, k, v = (x[: past + new] for x in data[request])
            wanted.append(exact(q[past:], k, v, window=(window - 1, 0), **shaping)[0])
        assert_near(out[0], torch.cat([*wanted, torch.zeros(padding, HEADS, DIM)]))
    return largest.size


@pytest.mark.parametrize("window", [2, 5])
def test_a_ring_takes_any_run_after_any_past(device, window):
    lengths = range(2 * window + 3)
    pasts, runs = zip(*((past, run) for past in lengths for run in lengths), strict=True)
    step_a_ring(device, window, [pasts, runs, [1] * len(pasts), [2] * len(pasts)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_ring_with_sinks_a_softcap_and_the_padding_of_graphs(device, dtype):
    steps = [(150, 3, 0), (1, 70, 200), (30, 1, 63), (1, 1, 1)]
    sinks = torch.randn(HEADS, device=device) + 2
    step_a_ring(device, 64, steps, padding=3, dtype=dtype, sinks=sinks, softcap=1.5)


@pytest.mark.parametrize("last", [(1, 1), (3, 1)])
def test_a_ring_is_never_copied(device, last):
    assert step_a_ring(device, 128, [(200, 100), last]) == sum(last) * HEADS * DIM


def test_an_ordinary_forward_names_the_right_implementation():
    register()
    with pytest.raises(ValueError, match='attn_implementation="tilewright"'):
        AttentionInterface()["paged|tilewright"](None, *torch.ones(3, 1, 1, 2, 8), None)
