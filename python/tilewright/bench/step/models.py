"""The models that are timed, with random weights."""

from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilewright.bench.architectures import DECODERS, Decoder


class Model(NamedTuple):
    """A Llama of these sizes, or a Qwen3-MoE if they include experts."""

    sizes: Decoder
    layers: int = 8
    tied: bool = False  # The head is the embedding.

    def shrunk(self) -> "Model":
        """For a CPU."""
        full = self.sizes
        kv_heads = max(full.kv_heads // 8, 1)
        sizes = full._replace(
            hidden=full.heads // full.kv_heads * kv_heads * 32,
            heads=full.heads // full.kv_heads * kv_heads,
            kv_heads=kv_heads,
            width=max(full.width // 1024, 1) * 32,
            vocabulary=full.vocabulary // 128,
            experts=min(full.experts, 16),
        )
        return self._replace(sizes=sizes, layers=2)


_SIZES = {sizes.name: sizes for sizes in DECODERS if sizes.value_dim is None}
MODELS = {name: Model(sizes) for name, sizes in _SIZES.items()} | {
    "llama-8b": Model(_SIZES["llama3-8b"], 32),
    "llama-1b": Model(_SIZES["llama3-1b"], 16, tied=True),
    "qwen3-30b": Model(_SIZES["qwen3-30b"], 12),  # Of 48.
}


def build(model: Model, dtype: torch.dtype, device: torch.device, longest: int) -> Any:
    """With transformers' default attention and experts, for up to `longest` tokens."""
    sizes = model.sizes
    experts = {
        "num_experts": sizes.experts,
        "num_experts_per_tok": sizes.top_k,
        "moe_intermediate_size": sizes.width,
        "norm_topk_prob": True,
    }
    config = AutoConfig.for_model(
        "qwen3_moe" if sizes.experts else "llama",
        **(experts if sizes.experts else {"intermediate_size": sizes.width}),
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.dim,
        num_hidden_layers=model.layers,
        tie_word_embeddings=model.tied,
        max_position_embeddings=longest,
        bos_token_id=None,
        eos_token_id=None,
    )
    with device:
        built = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    # Each product keeps its input's scale. A token's own embedding then stays a large part of its
    # state, so that tokens spread over the experts.
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in built.named_parameters():
        if weight.dim() == 1:
            weight.uniform_(0.75, 1.25, generator=generator)
        else:
            deviation = 1.0 if "embed_tokens" in name else weight.shape[-1] ** -0.5
            weight.normal_(std=deviation, generator=generator)
    return built
