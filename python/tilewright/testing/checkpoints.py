"""Seeded random 4-bit weights, as a checkpoint holds them, and their true values by definition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.memory import guarded

_USUAL_GROUPS = {"int4": 128, "mxfp4": 32, "nvfp4": 16}
_CODE_DEVIATION = {"int4": 4.6, "mxfp4": 2.9, "nvfp4": 2.9}  # Of uniformly random codes.


@dataclass(frozen=True)
class Scheme:
    """A kind of 4-bit weights."""

    format: str = "int4"
    group: int | None = None  # -1 is all of K. By default 128 for int4, or the format's only one.
    zeros: bool = False
    shuffled: bool = False  # With activation order, and another for each expert.
    scale_dtype: torch.dtype = torch.float16  # For int4.

    def group_size(self, k: int) -> int:
        """G, for weights with this K."""
        return k if self.group == -1 else self.group or _USUAL_GROUPS[self.format]

    def bytes_for(self, n: int, k: int) -> float:
        """Of the codes, scales and zeros of one matrix."""
        scale = self.scale_dtype.itemsize if self.format == "int4" else 1
        return n * k * (0.5 + (scale + self.zeros) / self.group_size(k))


@dataclass(frozen=True)
class Checkpoint:
    """The arguments of `pack_weights`."""

    codes: Tensor
    scales: Tensor
    format: str
    zeros: Tensor | None = None
    global_scale: Any = None
    g_idx: Tensor | None = None

    def pack(self) -> tilewright.PackedWeights:
        """In poisoned memory."""
        return tilewright.pack_weights(**vars(self)).map(guarded)

    def true_values(self) -> Tensor:
        """In fp64, with no use of the packed form."""
        codes = torch.stack((self.codes % 16, self.codes // 16), dim=-1).flatten(-2).double()
        k, count = codes.shape[-1], self.scales.shape[-1]
        groups = torch.arange(k, device=codes.device) * count // max(k, 1)
        if self.g_idx is not None:
            groups = self.g_idx.long().unsqueeze(-2)

        def by_weight(tensor: Tensor) -> Tensor:
            return tensor.double().gather(-1, groups.expand(codes.shape))

        if self.format == "int4":
            zeros = 8 if self.zeros is None else by_weight(self.zeros)
            return (codes - zeros) * by_weight(self.scales)
        exponent, mantissa = codes % 8 // 2, codes % 2
        sizes = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * (exponent - 2).exp2())
        values = torch.where(codes < 8, sizes, -sizes)
        if self.format == "mxfp4":
            powers = by_weight(self.scales.view(torch.uint8))
            return values * (powers - 127).exp2().masked_fill(powers == 255, torch.nan)
        overall = torch.as_tensor(1.0 if self.global_scale is None else self.global_scale)
        return values * by_weight(self.scales) * overall.to(values)[..., None]


def random_checkpoint(
    shape: Sequence[int], scheme: Scheme, generator: torch.Generator
) -> Checkpoint:
    """Weights [N, K] or [E, N, K] on the generator's device, of about K ** -0.5 in size."""
    *rows, k = shape
    device, group = generator.device, scheme.group_size(k)
    by_group = (*rows, k // max(group, 1))

    def integers(shape: Sequence[int], end: int) -> Tensor:
        return torch.randint(end, shape, generator=generator, dtype=torch.uint8, device=device)

    def factors(shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, device=device).uniform_(0.5, 2, generator=generator)

    usual = max(k, 1) ** -0.5 / _CODE_DEVIATION[scheme.format]
    scales, global_scale, g_idx = factors(by_group), None, None
    if scheme.format == "int4":
        scales = (scales * usual).to(scheme.scale_dtype)
    elif scheme.format == "mxfp4":
        scales = ((scales * usual).log2().round() + 127).to(torch.uint8)
    else:
        scales, global_scale = (scales * 64).to(torch.float8_e4m3fn), factors(rows) * usual / 64
    if scheme.shuffled:
        g_idx = factors((*rows[:-1], k)).argsort().int() // max(group, 1)
    zeros = integers(by_group, 16) if scheme.zeros else None
    codes = integers((*rows, k // 2), 256)
    return Checkpoint(codes, scales, scheme.format, zeros, global_scale, g_idx)
