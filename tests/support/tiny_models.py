"""Tiny random models of each family, with windows and chunks shorter than the tests' prompts."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilewright.integrations.transformers import register

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # Large enough for attention to be far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
HYBRID = {**GROUPED, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {
    **EXPERTS,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "intermediate_size": 32,
    "num_key_value_heads": 4,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
INDEXER = {"index_topk": 5, "index_head_dim": 16, "index_n_heads": 16}
FAMILIES = {
    "llama": {**GROUPED, "head_dim": 64},
    "mistral": {**GROUPED, "sliding_window": 6},
    "qwen3": GROUPED,
    "qwen3_moe": {**GROUPED, **EXPERTS, "num_experts": 4},
    "gemma2": {**HYBRID, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {**HYBRID, "query_pre_attn_scalar": 9},
    "gemma4_text": {
        **HYBRID,
        "num_hidden_layers": 4,
        "layer_types": HYBRID["layer_types"] * 2,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**HYBRID, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        **GROUPED,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
    },
    "deepseek_v3": LATENT,
    "deepseek_v32": {**LATENT, **INDEXER},
    "deepseek_v4": {
        **EXPERTS,
        **INDEXER,
        "head_dim": 32,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "hc_mult": 2,
        "n_routed_experts": 4,
        "sliding_window": 6,
        "partial_rotary_factor": 0.25,
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
}
# Their attention is that of a family above.
EXPERTS_ONLY = {
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "gemma4_text+experts": {
        **FAMILIES["gemma4_text"],
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
}


@functools.cache
def build(family, implementation, device, experts="eager"):
    """Every implementation of a family gets the same weights."""
    register()
    sizes = {**COMMON, **(FAMILIES | EXPERTS_ONLY)[family]}
    config = AutoConfig.for_model(family.removesuffix("+experts"), **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, experts_implementation=experts
        )
    return model.to(device).eval().requires_grad_(False)


def pair(family, device):
    return build(family, "tilewright", device), build(family, "eager", device)


def prompts(device, *kept):
    """Token ids and a padding mask, from one string of 0s and 1s for each request."""
    mask = torch.tensor([[int(digit) for digit in row] for row in kept])
    ids = torch.randint(2, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
