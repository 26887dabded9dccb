"""Reads each layout of narrow weights, from the parameters into which vLLM has loaded it.

A reader takes one matrix's parameters, or with a leading E the experts', by their names. `widths`
has the rows of each of the matrices that vLLM has merged. Readers also run on meta tensors.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations.vllm_plugin._forms import Tensors, flatten

Parts = Mapping[str, Tensor]


def gptq(parts: Parts, widths: Sequence[int]) -> Tensors:
    """A symmetric layer's zeros are 8, whether it stores them as 8 (v2) or as 7."""
    order = parts.get("g_idx")
    return flatten(tw.PackedWeights.from_gptq(parts["qweight"], parts["scales"], None, g_idx=order))


def awq(parts: Parts, widths: Sequence[int]) -> Tensors:
    return flatten(tw.PackedWeights.from_awq(parts["qweight"], parts["scales"], parts["qzeros"]))


def int4_bytes(parts: Parts, widths: Sequence[int]) -> Tensors:
    """GPTQ's or AWQ's experts, as vLLM rewrites them for shapes that Marlin does not take."""
    zeros = None
    if (pairs := parts.get("qzeros")) is not None and pairs.numel():  # [E,N/2,K/G]
        zeros = torch.stack((pairs & 15, pairs >> 4), dim=-2).flatten(-3, -2)
    return flatten(tw.pack_weights(parts["qweight"], parts["scales"], format="int4", zeros=zeros))


def compressed_int4(parts: Parts, widths: Sequence[int]) -> Tensors:
    """Each tensor is the transpose of GPTQ v2's."""
    codes, scales, zeros = parts["weight_packed"], parts["weight_scale"], None
    if "weight_zero_point" in parts:
        zeros = parts["weight_zero_point"].mT
    order = parts.get("weight_g_idx")
    return flatten(tw.PackedWeights.from_gptq(codes.mT, scales.mT, zeros, g_idx=order, v2=True))


def compressed_int8(parts: Parts, widths: Sequence[int]) -> Tensors:
    """Codes are offset by 128, so their top bit is that of two's complement inverted."""
    codes = parts["weight_packed"].contiguous().view(torch.uint8)
    return [codes ^ 0x80, parts["weight_scale"].float().contiguous()]


def fp8(parts: Parts, widths: Sequence[int]) -> Tensors:
    scale = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    return [parts["weight"], fp8_scales(scale, widths)]


def fp8_scales(scale: Tensor, widths: Sequence[int]) -> Tensor:
    """In fp32, by row or by block."""
    if scale.dim() == 2:
        return scale.float()
    # Each merged matrix has one. If they were merged on disk, only the first may be loaded.
    scale = scale.where(scale > torch.finfo(scale.dtype).min, scale.max())
    return _by_row(scale.float(), widths)[:, None]


def mxfp4(parts: Parts, widths: Sequence[int]) -> Tensors:
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"]
    return flatten(tw.pack_weights(codes, parts["weight_scale"], format="mxfp4"))


def compressed_nvfp4(parts: Parts, widths: Sequence[int]) -> Tensors:
    """Its global scale divides."""
    factors = parts["weight_global_scale"].reciprocal()
    return _nvfp4(parts["weight_packed"], parts["weight_scale"], factors, widths)


def modelopt_nvfp4(parts: Parts, widths: Sequence[int]) -> Tensors:
    return _nvfp4(parts["weight"], parts["weight_scale"], parts["weight_scale_2"], widths)


def _nvfp4(codes: Tensor, scales: Tensor, factors: Tensor, widths: Sequence[int]) -> Tensors:
    """Each merged matrix keeps its own global scale, where vLLM's kernels take one for all."""
    factors = factors.view(*codes.shape[:-2], len(widths))
    rows = _by_row(factors, widths) if len(widths) > 1 else factors
    return flatten(tw.pack_weights(codes, scales, format="nvfp4", global_scale=rows))


def _by_row(scales: Tensor, widths: Sequence[int]) -> Tensor:
    """From a value for each merged matrix, one for each row."""
    columns = zip(scales.split(1, dim=-1), widths, strict=True)
    return torch.cat([each.expand(*each.shape[:-1], rows) for each, rows in columns], dim=-1)
