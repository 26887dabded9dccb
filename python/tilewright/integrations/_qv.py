"""FlashAttention-3's `qv`, which makes a score q.k + qv.v: latent attention, in two halves.

That is plain attention over joined queries and joined keys, with V as a view of those keys.
"""

import torch
from torch import Tensor

from tilewright._parameters import FLOAT8
from tilewright.integrations._arguments import UnsupportedError

_MOST_DIMS = 576


def require_joinable(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, name: str = "qv") -> None:
    """torch.cat would convert types, and word its errors in terms of its own."""
    for label, tensor in (("q", q), ("k", k), ("v", v), (name, qv)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype in FLOAT8:  # K and V would need one scale. The original has none either.
            raise UnsupportedError(f"{label} is {tensor.dtype}, but {name} does not go with fp8")
    for label, tensor, partner, shape in (
        ("v", v, k, (*k.shape[:-1], *v.shape[-1:])),
        (name, qv, q, (*q.shape[:-1], *v.shape[-1:])),
    ):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, partner.dtype, partner.device):
            raise ValueError(
                f"{label} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but must be "
                f"{partner.dtype} {list(shape)} on {partner.device}"
            )
    if q.shape[-1] != k.shape[-1] or q.shape[-1] + qv.shape[-1] > _MOST_DIMS:
        raise ValueError(
            f"q, k and {name} have head dims of {q.shape[-1]}, {k.shape[-1]} and {qv.shape[-1]}, "
            f"but k's must be q's, and q's and {name}'s may add up to {_MOST_DIMS}"
        )


def join(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The q, k and v of plain attention. Keys are copied unless k and v lie side by side."""
    if _continues(k, v):
        return _side_by_side(q, qv), _side_by_side(k, v), v
    keys = _side_by_side(v, k)  # As in an MLA cache, whose kernels then read each row once.
    return _side_by_side(qv, q), keys, keys[..., : v.shape[-1]]


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    if _continues(left, right):
        return left.as_strided((*left.shape[:-1], left.shape[-1] + right.shape[-1]), left.stride())
    return torch.cat((left, right), dim=-1)


def _continues(left: Tensor, right: Tensor) -> bool:
    """Whether each row of `right` starts in memory where that of `left` ends."""
    if torch.compiler.is_compiling():  # A compiler picks its own storage.
        return False
    steps = zip(left.shape, left.stride(), right.stride(), strict=True)
    return (
        left.untyped_storage() is right.untyped_storage()
        and left.stride(-1) == right.stride(-1) == 1
        and right.storage_offset() == left.storage_offset() + left.shape[-1]
        and all(size == 1 or ours == theirs for size, ours, theirs in steps)
    )
