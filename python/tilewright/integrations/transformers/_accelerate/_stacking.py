"""Lays the weights of several projections end to end, so that one GEMM reads them all.

The parameters become views of one buffer, and nothing else refers to it. So they are held once,
what is written to them reaches the GEMM, and `.to()` frees it.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations.transformers._accelerate._stock import is_capturing

_STACKING = threading.Lock()
_STACKED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


def stacked(parts: Sequence[Tensor]) -> Tensor | None:
    """The parts, joined along their first dim. They move if they do not yet lie that way."""
    whole = _view(parts)
    if whole is None and _can_stack(parts):
        with _STACKING, torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            if _view(parts) is None:
                pieces = torch.cat(list(parts)).split([len(part) for part in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    part.data = piece
        whole = _view(parts)
    return whole


def _view(parts: Sequence[Tensor]) -> Tensor | None:
    first = parts[0]
    dtype, (_, *row) = first.dtype, first.shape
    end = start = first.data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.dtype != dtype or not part.is_contiguous():
            return None
        end += part.nbytes
    storage = first.untyped_storage()  # Separate allocations can be neighbours too.
    if end == start or end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((sum([part.shape[0] for part in parts]), *row), first.stride())


def _can_stack(parts: Sequence[Tensor]) -> bool:
    kinds = {(part.dtype, part.device, part.shape[1:], part.is_inference()) for part in parts}
    distinct = len({part.data_ptr() for part in parts}) == len(parts)
    return len(kinds) == 1 and distinct and not is_capturing(parts[0].device)


def part_in_state_dict(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Gives each stacked tensor a storage of its own, over the same memory.

    Of tensors that share a storage, `save_pretrained` makes copies on their device, and safetensors
    refuses some.
    """
    for name, _ in layer.named_modules(prefix=prefix.removesuffix(".")):
        if name.endswith(_STACKED):
            for key in (f"{name}.weight", f"{name}.bias"):
                x = state.get(key)
                if type(x) is not Tensor or x.is_meta or not x.is_contiguous():
                    continue
                storage, start = x.untyped_storage(), x.storage_offset() * x.itemsize
                if 0 < x.nbytes < storage.nbytes():
                    own = storage[start : start + x.nbytes]
                    state[key] = x.new_empty(0).set_(own, 0, x.shape, x.stride())
