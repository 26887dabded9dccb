"""Linear layers and the output head, on `gemm`."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tilewright.integrations._arguments import FLOATS
from tilewright.integrations.vllm_plugin import _operators
from tilewright.integrations.vllm_plugin._versions import withdraw_quantized_input

BLOCK = [128, 128]


class _Product:
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Our kernels read weights as a checkpoint holds them."""

    def scale(self, layer: Any) -> Tensor | None:
        return None

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _operators.linear(x, layer.weight, False, self.scale(layer), bias, None, None, 0.0)


class Linear(_Product, UnquantizedLinearMethod):
    pass


class Head(_Product, UnquantizedEmbeddingMethod):
    pass


class Float8Linear(_Product, LinearMethodBase):
    """Inputs get scales of their own in every step, even if the checkpoint has static ones."""

    def __init__(self, stock: Any, scale_name: str, by_block: bool) -> None:
        self._stock, self._scale_name, self._by_block = stock, scale_name, by_block

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self._stock.create_weights(*arguments, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = getattr(layer, self._scale_name).data
        if not self._by_block and scale.numel() != len(layer.weight):
            # Each merged matrix has one. If they were merged on disk, only the first is loaded.
            scale = scale.where(scale > torch.finfo(scale.dtype).min, scale.max()).flatten()
            widths = torch.tensor(layer.logical_widths, device=scale.device)
            scale = scale.expand(len(widths)).repeat_interleave(widths)
        if not self._by_block:
            scale = scale.float().view(-1, 1)
        getattr(layer, self._scale_name).data = scale

    def scale(self, layer: Any) -> Tensor:
        scale: Tensor = getattr(layer, self._scale_name)
        return scale


def is_ours(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), _Product)


def has_own_kernels(layer: nn.Module) -> bool:
    """Whether its forward pass may go round its method, as some routers' do."""
    return bool(type(layer).forward.__module__ != LinearMethodBase.__module__)


def adopt_head(layer: Any) -> str | None:
    """Gives the layer our kernel, or else the reason that it keeps vLLM's."""
    if type(layer.quant_method) is not UnquantizedEmbeddingMethod:
        return type(layer.quant_method).__name__
    layer.quant_method = Head()
    return None


def adopt(layer: Any) -> str | None:
    """Gives the layer our kernel, or else the reason that it keeps vLLM's."""
    stock = layer.quant_method
    if type(stock) is UnquantizedLinearMethod:
        if layer.weight.dim() != 2 or layer.weight.dtype not in FLOATS:
            return "not a matrix of floats"
        layer.quant_method = Linear()
        return None

    scheme = getattr(layer, "scheme", stock)  # compressed-tensors has one method for many formats.
    name = type(scheme).__name__
    if name not in ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"):
        return name
    if "Marlin" in type(scheme.fp8_linear).__name__ or layer.weight.dtype != torch.float8_e4m3fn:
        return "fp8 weights with 16-bit inputs"
    block = scheme.weight_block_size
    if block is not None and list(block) != BLOCK:
        return f"fp8 blocks of {list(block)}"
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    layer.quant_method = Float8Linear(stock, scale_name, block is not None)
    withdraw_quantized_input(layer)
    return None
