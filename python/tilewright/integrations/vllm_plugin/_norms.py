"""RMS norms that stand alone, on `rms_norm`."""

from types import MethodType
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from tilewright.integrations.vllm_plugin import _operators

KINDS = (RMSNorm, GemmaRMSNorm)


def _plain(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight, eps = norm.weight if norm.has_weight else None, norm.variance_epsilon
    if residual is None:
        return _operators.rms_norm(x, weight, eps, 0.0)
    if x.dim() == 2:  # Like vLLM's own kernel, it overwrites the residual.
        return _operators.add_rms_norm(x, residual, weight, eps), residual
    total = x + residual
    return _operators.rms_norm(total, weight, eps, 0.0), total


def _gemma(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    total = x if residual is None else x + residual
    out = _operators.rms_norm(total, norm.weight, norm.variance_epsilon, 1.0)
    return out if residual is None else (out, total)


def is_plain(norm: Any) -> bool:
    """Whether it is x * rsqrt(mean(x^2) + eps) * weight, as our fused calls have it."""
    method = getattr(norm, "_forward_method", None)
    return getattr(method, "__func__", None) is _plain and bool(norm.has_weight)


def adopt(norm: Any) -> str | None:
    """Gives the layer our kernel, or else the reason that it keeps vLLM's."""
    kind = type(norm)
    base = RMSNorm if isinstance(norm, RMSNorm) else GemmaRMSNorm
    if (kind.forward_native, kind.forward_cuda) != (base.forward_native, base.forward_cuda):
        return kind.__name__
    if getattr(norm, "variance_size_override", None) is not None:
        return "variance of some dims"
    norm._forward_method = MethodType(_plain if base is RMSNorm else _gemma, norm)
    return None
