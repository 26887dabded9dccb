"""Linear layers and the output head, on `gemm`."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tilewright.integrations._arguments import FLOATS
from tilewright.integrations._inquiry import runs_linear
from tilewright.integrations.vllm_plugin import _forms, _operators, _readers, _schemes
from tilewright.integrations.vllm_plugin._versions import (
    is_plain_when_quantized,
    withdraw_quantized_input,
)

BLOCK = [128, 128]


class _Product:
    form = _forms.PLAIN

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Our kernels read weights as a checkpoint holds them."""

    def weights(self, layer: Any) -> tuple[str, _forms.Tensors]:
        return self.form, [layer.weight, None]

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        form, weights = self.weights(layer)
        return _operators.linear(x, form, weights, False, bias, None, None, 0.0)


class Linear(_Product, UnquantizedLinearMethod):
    pass


class Head(_Product, UnquantizedEmbeddingMethod):
    pass


class Float8Linear(_Product, LinearMethodBase):
    """Inputs get scales of their own in every step, even if the checkpoint has static ones."""

    form = _forms.FP8

    def __init__(self, stock: Any, scale_name: str, by_block: bool) -> None:
        self._stock, self._scale_name, self.by_block = stock, scale_name, by_block

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self._stock.create_weights(*arguments, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.by_block:
            scale = getattr(layer, self._scale_name)
            scale.data = _readers.fp8_scales(scale.data, layer.logical_widths)

    def weights(self, layer: Any) -> tuple[str, _forms.Tensors]:
        return self.form, [layer.weight, getattr(layer, self._scale_name)]


class NarrowLinear(_Product, LinearMethodBase):
    """Inputs are not rounded, even if the checkpoint has scales for them."""

    def __init__(self, stock: Any, scheme: _schemes.Scheme) -> None:
        self._stock, self._scheme, self.form = stock, scheme, scheme.form

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self._stock.create_weights(*arguments, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._scheme.convert(layer, "", _widths(layer))

    def weights(self, layer: Any) -> tuple[str, _forms.Tensors]:
        return self.form, _forms.stored(layer)


def _widths(layer: Any) -> list[int]:
    """This rank's rows of each matrix that the layer has merged."""
    return list(layer.output_partition_sizes)


def is_ours(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), _Product)


def is_block_fp8(layer: Any) -> bool:
    return isinstance(layer.quant_method, Float8Linear) and layer.quant_method.by_block


def has_own_kernels(layer: nn.Module) -> bool:
    """Whether its forward pass may go round its method, as some routers' do."""
    return bool(type(layer).forward.__module__ != LinearMethodBase.__module__)


def adopt_head(layer: Any) -> str | None:
    """Gives the layer our kernel, or else the reason that it keeps vLLM's."""
    # ModelOpt gives the second to a head that it has left out.
    if type(layer.quant_method) not in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod):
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

    try:
        layer.quant_method = _fp8_method(layer) or NarrowLinear(stock, _narrow_scheme(layer))
    except _schemes.UnknownError as reason:
        return str(reason)
    withdraw_quantized_input(layer)
    return None


def _fp8_method(layer: Any) -> Float8Linear | None:
    """If vLLM would round the layer's inputs to fp8. Under Marlin it does not."""
    method = _schemes.method_of(layer)
    if type(method).__name__ not in ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"):
        return None
    if "Marlin" in type(method.fp8_linear).__name__ or layer.weight.dtype != torch.float8_e4m3fn:
        return None
    if (block := method.weight_block_size) is not None and list(block) != BLOCK:
        raise _schemes.UnknownError(f"fp8 blocks of {list(block)}")
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    return Float8Linear(layer.quant_method, scale_name, block is not None)


def _narrow_scheme(layer: Any) -> _schemes.Scheme:
    scheme, widths = _schemes.recognise(layer), _widths(layer)
    if has_own_kernels(layer) and not is_plain_when_quantized(layer):  # They need vLLM's layout.
        raise _schemes.UnknownError(type(layer).__name__)
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    b, scale = _forms.right_operand(scheme.form, scheme.rehearse(layer, "", widths), k)
    x = torch.empty(1, k, dtype=layer.params_dtype, device="meta")
    device = next(layer.parameters()).device
    if not runs_linear(x, b, sum(widths), device, b_scale=scale):
        raise _schemes.UnknownError(_schemes.no_kernel(scheme.form, x.dtype, device))
    return scheme
