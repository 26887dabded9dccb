"""Rewrites a saved gpt-oss in the layout that OpenAI publishes, with random MXFP4 experts."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

QUANTIZATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
        *("model.embed_tokens", "lm_head"),
    ],
}


def quantize(folder):
    """Returns the model as transformers dequantises it, in fp32."""
    path, random = folder / "model.safetensors", torch.Generator().manual_seed(0)
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8}
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=random, **options)
        tensors[f"{name}_scales"] = torch.randint(120, 123, groups, generator=random, **options)
    save_file(tensors, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    twin = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=Mxfp4Config(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    return twin.float().requires_grad_(False)
