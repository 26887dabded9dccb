"""Turns other libraries' conventions for arguments into ours, and refuses what we do not do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._parameters import FLOAT8

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class UnsupportedError(NotImplementedError, ValueError):
    """The original library takes this argument, and its callers catch one base or the other."""


def refuse(**features: bool) -> None:
    """Raises for the first named argument that asks for something."""
    for name, asked in features.items():
        if asked:
            raise UnsupportedError(f"tilewright does not support {name}: leave it at its default")


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise UnsupportedError(
            f"{name} is {probability}, but must be 0: tilewright is for inference, with no dropout"
        )


def require_layout(layout: str, **tensors: Tensor) -> None:
    """Checks ranks in the caller's own terms, before any tensor is reshaped."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.dim() != layout.count(",") + 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {layout}")


def require_one_per_request(batch: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != (batch,):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [B] = [{batch}]")


def require_output(
    name: str, out: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """For a tensor that receives a copy, since `copy_` would broadcast and convert anything."""
    if out.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(out.shape)}, but must have {list(shape)}")
    if out.dtype not in dtypes:
        raise ValueError(f"{name} is {out.dtype}, but must be one of {', '.join(map(str, dtypes))}")


def flash_options(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int] | None, softcap: float
) -> dict[str, Any]:
    """In flash-attn, any negative side of a window is open, and a cap of 0 is no cap."""
    left, right = (-1, -1) if window_size is None else window_size
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": (max(int(left), -1), max(int(right), -1)),
        "softcap": softcap or None,
    }


def descales(tensors: Sequence[Tensor], scales: Sequence[Tensor | None]) -> dict[str, Any]:
    """The scales of those of q, k and v that are fp8.

    Engines pass a layer's descales whatever its types, and rely on 16-bit data not being scaled.
    """
    named = zip(("q_scale", "k_scale", "v_scale"), tensors, scales, strict=True)
    return {
        name: scale for name, tensor, scale in named if getattr(tensor, "dtype", None) in FLOAT8
    }


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts as torch.autocast does for torch's own attention."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )
