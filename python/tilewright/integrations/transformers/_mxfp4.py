"""Loads gpt-oss with its experts in MXFP4, as the checkpoint has them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models import gpt_oss
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import Mxfp4Config

import tilewright as tw
from tilewright import _packing
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations._inquiry import runs_experts

_PROJECTIONS = ("gate_up_proj", "down_proj")
_GROUP = 32


class Mxfp4Experts(nn.Module):
    """In place of GptOssExperts. Its `state_dict` has the checkpoint's names and layout.

    It starts with the checkpoint's tensors as its parameters, for transformers to load. `pack` then
    puts packed buffers in their place.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        experts, hidden, width = stock.num_experts, stock.hidden_size, stock.intermediate_size
        self.alpha, self.limit = stock.alpha, stock.limit
        self.inputs = dict(zip(_PROJECTIONS, (hidden, width), strict=True))
        for name, rows in zip(_PROJECTIONS, (2 * width, hidden), strict=True):
            groups = (experts, rows, self.inputs[name] // _GROUP)
            for part, shape in (("blocks", (*groups, _GROUP // 2)), ("scales", groups)):
                stored = nn.Parameter(torch.empty(shape, dtype=torch.uint8), requires_grad=False)
                self.register_parameter(f"{name}_{part}", stored)
            bias = nn.Parameter(torch.empty(experts, rows), requires_grad=False)
            self.register_parameter(f"{name}_bias", bias)

    def pack(self) -> None:
        for name in _PROJECTIONS:
            stored = [self._parameters.pop(f"{name}_{part}") for part in ("blocks", "scales")]
            self._hold(name, *stored)

    def _hold(self, name: str, blocks: Any, scales: Any) -> None:
        packed = tw.pack_weights(blocks.flatten(2), scales, format="mxfp4")
        self.register_buffer(f"{name}_codes", packed.codes, persistent=False)
        self.register_buffer(f"{name}_exponents", packed.scales, persistent=False)

    def weights(self) -> Iterator[tw.PackedWeights]:
        for name, k in self.inputs.items():
            parts = getattr(self, f"{name}_codes"), getattr(self, f"{name}_exponents")
            yield tw.PackedWeights("mxfp4", k, *parts)

    def options(self) -> dict[str, Any]:
        """Those of `moe`."""
        biases = {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        gate = {"limit": self.limit, "silu_alpha": self.alpha, "up_offset": 1.0}
        return {"interleaved": True, **gate, **biases}

    def forward(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self.weights()
        return tw.moe(hidden_states, gate_up, down, ids, weights, **self.options())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, packed in zip(_PROJECTIONS, self.weights(), strict=True) if self._buffers else ():
            destination[f"{prefix}{name}_blocks"] = _blocks(packed)
            destination[f"{prefix}{name}_scales"] = packed.scales.mT.contiguous()

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        state = dict(state)
        for name, held in zip(_PROJECTIONS, self.weights(), strict=True) if self._buffers else ():
            keys = [f"{prefix}{name}_blocks", f"{prefix}{name}_scales"]
            if any(key not in state for key in keys):
                missing += [key for key in keys if key not in state]
                continue
            blocks, scales = (state.pop(key).to(held.device) for key in keys)
            shape = (*held.shape[:2], held.k // _GROUP, _GROUP // 2)
            if blocks.shape != shape:
                raise ValueError(f"{keys[0]} has shape {list(blocks.shape)}, not {list(shape)}")
            self._hold(name, blocks, scales)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


def _blocks(packed: tw.PackedWeights) -> Tensor:
    blocks = packed.codes.new_empty(*packed.shape[:2], packed.k // 2)
    for expert, rows in _packing.slices(packed.shape):
        codes = _packing.unpack(packed.codes[expert][rows], packed.k)
        blocks[expert][rows] = codes[:, ::2] | codes[:, 1::2] << 4
    return blocks.view(*blocks.shape[:2], -1, _GROUP // 2)


class _Quantizer(HfQuantizer):
    quantization_config: Mxfp4Config
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if options.get("use_kernels"):
            raise _cannot("use_kernels replaces the layers around them")
        plain = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if name.endswith("mlp.experts") and should_convert_module(name, plain):
                if type(module) is not gpt_oss.modeling_gpt_oss.GptOssExperts:
                    raise _cannot(f"{type(module).__name__} is not gpt-oss's own class")
                model.set_submodule(name, Mxfp4Experts(module))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        for module in model.modules():
            if isinstance(module, Mxfp4Experts):
                if any(each.is_meta for each in module.parameters()):
                    raise _cannot("device_map has offloaded some")
                module.pack()


def _cannot(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"tilewright cannot keep the experts in MXFP4, as {reason}: "
        "pass quantization_config=Mxfp4Config(dequantize=True)"
    )


def choose_quantizer(
    stock: Callable[..., Any], config: Any, asked: Any, device_map: Any, *more: Any, **named: Any
) -> Any:
    """Ours, if the model's experts are to be ours and we have kernels wherever they may go."""
    stored = getattr(config, "quantization_config", None)
    if (
        config._experts_implementation == "tilewright"
        and config.model_type == "gpt_oss"
        and isinstance(stored, dict)
        and stored.get("quant_method") == "mxfp4"
        and (asked is None or (isinstance(asked, Mxfp4Config) and not asked.dequantize))
        # transformers' plans for sharding do not know our parameters.
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())
        and all(_has_kernels(config, device) for device in _devices(device_map))
    ):
        config.quantization_config = AutoHfQuantizer.merge_quantization_configs(stored, asked)
        return _Quantizer(config.quantization_config), config, device_map
    return stock(config, asked, device_map, *more, **named)


def _devices(device_map: Any) -> set[Any]:
    """A model that is loaded with no `device_map` may well be moved to the GPU next."""
    if isinstance(device_map, dict):
        return set(device_map.values())
    if not torch.accelerator.is_available():
        return {"cpu"}
    gpu = torch.accelerator.current_accelerator()
    if device_map is None:
        return {"cpu", f"{gpu}:{torch.accelerator.current_device_index()}"}
    return {f"{gpu}:{index}" for index in range(torch.accelerator.device_count())}


def _has_kernels(config: Any, place: Any) -> bool:
    if place == "disk" or (device := torch.device(place)).type not in ("cpu", "cuda"):
        return False
    if config.hidden_size % _GROUP or config.intermediate_size % _GROUP:
        return False
    with torch.device("meta"):
        experts = Mxfp4Experts(gpt_oss.modeling_gpt_oss.GptOssExperts(config)).bfloat16()
        x = torch.empty(1, config.hidden_size, dtype=torch.bfloat16)
    experts.pack()
    gate_up, down = experts.weights()
    return runs_experts(x, gate_up, down, config.num_experts_per_tok, device, **experts.options())
