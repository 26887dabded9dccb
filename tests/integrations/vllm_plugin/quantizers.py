"""Rewrite a checkpoint with narrow weights, and return its dequantised twin.

None of them uses tilewright: bytes and values come from compressed-tensors and vLLM's helpers.
"""

import json

import torch
from checkpoints import PLAIN
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor, compress_module
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils, quant_utils
from vllm.scalar_type import scalar_types

# Unlike global scales for the parts of a merged layer. Their block scales make up for them.
HEADROOM = {"k_proj": 3.0, "v_proj": 7.0, "up_proj": 5.0}


def _read(folder):
    """The checkpoint's tensors, and the names of its projections."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    return tensors, [name for name in weights if "_proj" in name]


def _plain_layers(tensors):
    return ["lm_head", *(name[:-7] for name in tensors if name.endswith("mlp.gate.weight"))]


def _write(folder, tensors, stored, values, method):
    """`stored` and `values` have, for each projection, its tensors and its true weight."""
    path = folder / "model.safetensors"
    dequantised = {f"{name}.weight": x.float().contiguous() for name, x in values.items()}
    path.unlink()
    save_file(tensors | dequantised, path, {"format": "pt"})
    twin = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **PLAIN)
    path.unlink()  # The twin may still map that file.

    kept = {name: x for name, x in tensors.items() if name not in dequantised}
    for name, parts in stored.items():
        kept |= {f"{name}.{part}": x.contiguous() for part, x in parts.items()}
    save_file(kept, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    return twin.requires_grad_(False)


def _each(folder, quantize, method):
    tensors, names = _read(folder)
    stored, values = {}, {}
    for name in names:
        stored[name], values[name] = quantize(name, tensors[f"{name}.weight"])
    return _write(folder, tensors, stored, values, method)


def _shuffled(inputs):
    """An activation order. Layers that read the same input have the same one."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))


def gptq(folder, group=64, act_order=False, v2=False):
    def quantize(name, weight):
        rows, columns = weight.T.shape
        order = _shuffled(rows) if act_order else torch.arange(rows)
        values, codes, scales, _ = quant_utils.quantize_weights(
            weight.T[order].half(), scalar_types.uint4b8, group
        )
        place = order.argsort()
        zeros = torch.full(scales.shape, 8 if v2 else 7)
        return {
            "qweight": quant_utils.gptq_pack(codes[place], 4, rows, columns),
            "qzeros": quant_utils.pack_cols(zeros, 4, *zeros.shape),
            "scales": scales,
            "g_idx": (place // (rows // len(scales))).int(),
        }, values[place].T

    method = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True}
    method |= {"desc_act": act_order, "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    method["modules_in_block_to_quantize"] = ["_proj"]  # Or 0.26 misses Qwen3-MoE's plain MLPs.
    return _each(folder, quantize, method)


def awq(folder, group=64):
    def quantize(name, weight):
        values, codes, scales, zeros = quant_utils.quantize_weights(
            weight.T.half(), scalar_types.uint4, group, zero_points=True
        )
        return {
            "qweight": quant_utils.awq_pack(codes, 4, *codes.shape),
            "qzeros": quant_utils.awq_pack(zeros, 4, *zeros.shape),
            "scales": scales,
        }, values.T

    method = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return _each(folder, quantize, method | {"version": "gemm"})


def modelopt(folder):
    """Its codes are those of compressed-tensors' NVFP4, and its global scale is the reciprocal."""

    def quantize(name, weight):
        layer = _linear(weight)
        quantization.initialize_module_for_quantization(layer, scheme("NVFP4A16"))
        _calibrate(name, layer)
        compress_module(layer)
        parts = layer.weight_packed.data, layer.weight_scale.data, 1 / layer.weight_global_scale[0]
        values = nvfp4_emulation_utils.dequantize_to_dtype(*parts, torch.float32, swizzle=False)
        stored = dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True))
        return stored | {"input_scale": torch.tensor(0.01)}, values

    ignored = _plain_layers(_read(folder)[0])
    method = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    return _each(folder, quantize, method)


def scheme(preset, target="Linear", **changes):
    """One of compressed-tensors' presets, with changes to its weights' arguments."""
    found = quantization.preset_name_to_scheme(preset, [target])
    if changes:
        arguments = found.weights.model_dump(exclude_unset=True) | changes
        found.weights = quantization.QuantizationArgs(**arguments)
    return found


def weight_only(found):
    found.input_activations = None
    return found


def _linear(weight):
    layer = nn.Linear(*weight.T.shape, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _calibrate(name, layer):
    """Rounding to nearest, with scales from each group's range."""
    weight, arguments = layer.weight.data, layer.quantization_scheme.weights
    rows, groups = torch.atleast_2d(layer.weight_scale).shape
    if hasattr(layer, "weight_g_idx"):
        order = _shuffled(weight.shape[1])
        layer.weight_g_idx.data.copy_(order.argsort() // arguments.group_size)
        weight = weight[:, order]
    blocks = weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
    low, high, overall = blocks.amin((1, 3)), blocks.amax((1, 3)), None
    if hasattr(layer, "weight_global_scale"):
        headroom = HEADROOM.get(name.rpartition(".")[2], 1.0)
        overall = layer.weight_global_scale.data = generate_gparam(low.min(), high.max()) / headroom
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data.fill_(100.0)
    scales, zeros = calculate_qparams(low, high, arguments, overall)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))


@torch.compiler.set_stance("force_eager")  # It would take a minute to compile its rounding to fp4.
def compressed_tensors(folder, schemes):
    """The library sees a tree of linear layers, because transformers' experts are not such."""
    tensors, names = _read(folder)
    tree = nn.Module()
    for name in names:
        parent = tree
        for step in name.split(".")[:-1]:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(name.rpartition(".")[2], _linear(tensors[f"{name}.weight"]))
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    quantization.apply_quantization_config(
        tree, quantization.QuantizationConfig(config_groups=groups)
    )
    layers = {name: tree.get_submodule(name) for name in names}
    for name, layer in layers.items():
        _calibrate(name, layer)

    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    stored = {name: dict(layer.state_dict()) for name, layer in layers.items()}
    method = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(tree)
    values = {name: layer.weight.data for name, layer in layers.items()}
    return _write(folder, tensors, stored, values, method | {"ignore": _plain_layers(tensors)})
