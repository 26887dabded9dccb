"""Recognises a layer's narrow weights by the class with which vLLM would run them.

Only exact classes count, and each must have settings that we know.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.offloader import get_offloader

from tilewright.integrations.vllm_plugin import _forms, _readers, _versions

_BLOCKS = ([128, 128], [32, 32])


class UnknownError(Exception):
    """Says, for the log, why the layer keeps vLLM's kernel."""


@dataclass(frozen=True)
class Scheme:
    form: str
    reader: Callable[[_readers.Parts, Sequence[int]], _forms.Tensors]
    ordered: bool = False  # Its g_idx counts. Otherwise one may be there, unloaded.
    transposed: bool = False

    def rehearse(self, layer: Any, prefix: str, widths: Sequence[int]) -> _forms.Tensors:
        """What `convert` would store, as meta tensors. The layer does not change."""
        parts = self._parts(layer, prefix)
        try:
            tensors = self.reader({name: x.to("meta") for name, x in parts.items()}, widths)
        except ValueError as error:
            raise UnknownError(str(error)) from error
        if self.ordered and not _has_whole_groups(parts):
            raise UnknownError("activation order in a shard of the inputs")
        return tensors

    def convert(self, layer: Any, prefix: str, widths: Sequence[int]) -> None:
        _forms.store(layer, prefix, self.reader(self._parts(layer, prefix), widths))

    def _parts(self, layer: Any, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): x.data.mT if self.transposed and x.dim() == 3 else x.data
            for name, x in layer.named_parameters(recurse=False)
            if name.startswith(prefix) and (self.ordered or "g_idx" not in name)
        }


def _has_whole_groups(parts: _readers.Parts) -> bool:
    """A rank's inputs are a run of the layer's, which holds some of each group."""
    if "g_idx" in parts:
        order, groups = parts["g_idx"], parts["scales"].shape[-2]
    else:
        order, groups = parts["weight_g_idx"], parts["weight_scale"].shape[-1]
    k = order.shape[-1]
    return bool(
        (order.sort().values == torch.arange(k, device=order.device) // (k // groups)).all()
    )


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnknownError(otherwise)


def _gptq(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    _require(config.weight_bits == 4, f"{config.weight_bits}-bit GPTQ")
    _require(config.is_sym, "GPTQ with zero points")
    return Scheme("int4", _readers.gptq, ordered=config.desc_act)


def _awq(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    _require(config.weight_bits == 4 and config.zero_point, "AWQ other than 4-bit with zero points")
    _require_gemm_layout(config.full_config)
    return Scheme("int4", _readers.awq)


def _require_gemm_layout(config: dict[str, Any]) -> None:
    version = str(config.get("version", "gemm")).lower()
    _require(version == "gemm", f"AWQ's {version} layout")


def _int4_bytes(method: Any, layer: Any) -> Scheme:
    config = method.quant_config
    _require(config.weight_bits == 4, f"{config.weight_bits}-bit {config.linear_quant_method}")
    if config.linear_quant_method == "gptq":  # This class's loader knows neither.
        _require(not config.has_zp, "GPTQ with zero points")
        _require(not config.full_config.get("desc_act"), "activation order that vLLM has dropped")
    else:
        _require_gemm_layout(config.full_config)
    return Scheme("int4", _readers.int4_bytes)


def _compressed_integers(method: Any, layer: Any) -> Scheme:
    ordered = _versions.has_activation_order(method)
    if method.num_bits == 4:
        scheme = Scheme("int4", _readers.compressed_int4, ordered)
    else:
        _require(method.num_bits == 8, f"int{method.num_bits}")
        _require(method.strategy == "channel", "int8 in groups")
        _require(getattr(method, "symmetric", True), "int8 with zero points")
        scheme = Scheme(_forms.INT8, _readers.compressed_int8)
    return replace(scheme, transposed=_versions.has_transposed_experts(layer))


def _weight_only_fp8(method: Any, layer: Any) -> Scheme:
    _require(layer.weight.dtype == torch.float8_e4m3fn, "fp8 that is made while loading")
    if (block := method.weight_block_size) is not None:
        _require(list(block) in _BLOCKS, f"fp8 blocks of {list(block)}")
        whole = all(rows % block[0] == 0 for rows in layer.logical_widths[:-1])
        _require(whole, "shards that cut fp8 blocks")
    return Scheme(_forms.WEIGHT_ONLY_FP8, _readers.fp8)


def _always(form: str, reader: Any) -> Callable[[Any, Any], Scheme]:
    return lambda method, layer: Scheme(form, reader)


_SCHEMES = {
    name: recognise
    for recognise, names in (
        (_gptq, ["AutoGPTQLinearMethod", "AutoGPTQMoEMethod"]),
        (_awq, ["AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"]),
        (_int4_bytes, ["MoeWNA16Method"]),
        (_compressed_integers, ["CompressedTensorsWNA16", "CompressedTensorsWNA16MoEMethod"]),
        (_weight_only_fp8, ["CompressedTensorsW8A16Fp8", "Fp8LinearMethod"]),
        (
            _always("mxfp4", _readers.mxfp4),
            [
                "CompressedTensorsW4A4Mxfp4",
                "CompressedTensorsW4A4Mxfp4MoEMethod",
                "GptOssMxfp4MoEMethod",
            ],
        ),
        (
            _always("nvfp4", _readers.compressed_nvfp4),
            ["CompressedTensorsW4A4Fp4", "CompressedTensorsW4A4Nvfp4MoEMethod"],
        ),
        (
            _always("nvfp4", _readers.modelopt_nvfp4),
            ["ModelOptNvFp4LinearMethod", "ModelOptNvFp4FusedMoE"],
        ),
    )
    for name in names
}


def method_of(layer: Any) -> Any:
    """compressed-tensors has one method for many schemes. Another adds rotations to a scheme."""
    plain = type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod"
    return layer.scheme if plain else layer.quant_method


def recognise(layer: Any) -> Scheme:
    method = method_of(layer)
    found = _SCHEMES.get(_versions.scheme_name(method))
    if found is None:
        raise UnknownError(type(method).__name__)
    # An offloader moves parameters by their names and shapes, and packing changes both.
    _require(type(get_offloader()).__name__ == "NoopOffloader", "offloaded weights")
    return found(method, layer)


def no_kernel(form: str, dtype: torch.dtype, device: torch.device) -> str:
    return f"no {form} kernel for {str(dtype).removeprefix('torch.')} on {device.type}"
