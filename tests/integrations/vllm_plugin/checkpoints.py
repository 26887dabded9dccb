"""Tiny random checkpoints, and what transformers makes of the same weights."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

VOCABULARY = 512
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.08,  # Large enough for attention to be far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 256,
    "max_position_embeddings": 2048,
}
WINDOW = {"sliding_window": 24}
HYBRID = {**GROUPED, **WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "norm_topk_prob": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {**GROUPED, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {**GROUPED, **WINDOW},
    "qwen2": {**GROUPED, "tie_word_embeddings": True},
    "qwen3": GROUPED,
    "qwen3_moe": {**GROUPED, **EXPERTS, "num_experts": 8},
    "gemma2": {**HYBRID, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {
        **HYBRID,
        "max_position_embeddings": 131072,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "bloom": {},
    "bert": {"intermediate_size": 256},
    "deepseek_v3": {
        **EXPERTS,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 256,
        "max_position_embeddings": 2048,
        "q_lora_rank": 128,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "initializer_range": 0.04,
    },
}
FAMILIES["deepseek_v32"] = FAMILIES["deepseek_v3"] | {"index_n_heads": 32, "index_topk": 48}
FAMILIES["deepseek_v4"] = {
    "num_hidden_layers": 3,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "compressed_sparse", "heavily_compressed")
    ],
    "mlp_layer_types": ["moe"] * 3,
    "max_position_embeddings": 2048,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "index_n_heads": 32,
    "index_topk": 48,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "topk_method": "noaux_tc",
    "initializer_range": 0.04,
}


def save(family, folder, **sizes):
    """Writes the checkpoint, and returns the model. Its weights are exact in bf16."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(COMMON | FAMILIES[family] | sizes))
    model = (AutoModel if family == "bert" else AutoModelForCausalLM).from_config(config, **PLAIN)
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        if weight.dim() == 1 or name.endswith("bias"):  # They start as all ones or all zeros.
            weight.add_(torch.randn_like(weight), alpha=2 if "sinks" in name else 0.2)
        weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    if family == "bloom":  # vLLM has the exact GELU here, and transformers the tanh form.
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    return model


def _rounded(weight, rows, columns):
    """fp8 values and a scale for each block of this size. The weight becomes their product."""
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    values = (blocks / scale).to(torch.float8_e4m3fn)
    weight.copy_((values.float() * scale).view(padded.shape)[: len(weight)])
    return values.view(padded.shape)[: len(weight)], scale[:, 0, :, 0]


def quantize(folder, scales):
    """Rewrites a checkpoint in fp8, by "block", "channel" or "tensor". Returns it in fp32."""
    path = folder / "model.safetensors"
    rounded = {name: weight.clone() for name, weight in load_file(path).items()}
    tensors = dict(rounded)
    for name, weight in rounded.items():
        if re.search(r"((?<!weights)_proj.*|indexer\.w(k|q_b))\.weight$", name):
            block = {"block": (128, 128), "channel": (1, weight.shape[1]), "tensor": weight.shape}
            tensors[name], scale = _rounded(weight, *block[scales])
            suffix = "_scale_inv" if scales == "block" else "_scale"
            tensors[name + suffix] = scale.reshape(()) if scales == "tensor" else scale.contiguous()
    save_file(rounded, path, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, **PLAIN).requires_grad_(False)
    path.unlink()  # The model may still map that file.
    save_file(tensors, path, {"format": "pt"})

    plain = ["lm_head", *(name[:-7] for name in tensors if name.endswith("mlp.gate.weight"))]
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": plain}
    if scales == "block":
        method["weight_block_size"] = [128, 128]
    elif scales == "channel":
        eight = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": eight | {"strategy": "channel", "dynamic": False},
            "input_activations": eight | {"strategy": "token", "dynamic": True},
        }
        method = {"quant_method": "compressed-tensors", "format": "float-quantized"}
        method |= {"ignore": plain, "config_groups": {"all": group}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    return model


def save_adapter(model, folder, rank=8):
    """Writes a LoRA adapter, and merges it into the model."""
    targets, tensors = ["q_proj", "o_proj", "up_proj", "down_proj"], {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in targets:
            a = (torch.randn(rank, module.in_features) / 8).bfloat16()
            b = (torch.randn(module.out_features, rank) / 8).bfloat16()
            module.weight += b.float() @ a.float()
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def prompts(lengths, shared=0):
    """Random tokens, of which the first `shared` are the same in every prompt."""
    generator = torch.Generator().manual_seed(1)
    start, *rests = (
        torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        for length in (shared, *lengths)
    )
    return [start + rest for rest in rests]


def errors(model, answers):
    """How far each generated token's log-prob in vLLM is from the model's, after the same text."""
    found = []
    for answer in answers:
        prompt, output = list(answer.prompt_token_ids), answer.outputs[0]
        tokens = list(output.token_ids)
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        for token, given, row in zip(tokens, output.logprobs, logits.log_softmax(1), strict=True):
            found.append(abs(given[token].logprob - row[token].item()))
    return torch.tensor(found)
