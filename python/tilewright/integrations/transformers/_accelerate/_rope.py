"""The cosines and sines of a step, in the form that `rope` and `append_attention` take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    rows: Tensor  # [T]. Each token's row of the table.
    cos_sin: Tensor


class Frequencies(NamedTuple):
    inverse: Tensor
    scale: float

    def cos_sin(self, positions: Tensor) -> Tensor:
        """A row for each position. The angles are rounded as the model rounds them."""
        angles = (positions[..., None] * self.inverse.float()).flatten(0, -2)
        table = angles.new_empty(len(angles), 2, len(self.inverse))
        torch.cos(angles, out=table[:, 0])
        torch.sin(angles, out=table[:, 1])
        return (table if self.scale == 1 else table.mul_(self.scale)).flatten(1)


def read_frequencies(rotary: Any, layer_type: str | None) -> Frequencies | None:
    """None if they depend on the positions, as dynamic NTK's and LongRoPE's do."""
    kind = rotary.rope_type if layer_type is None else rotary.rope_type[layer_type]
    if "dynamic" in kind or kind == "longrope":
        return None
    prefix = "" if layer_type is None else f"{layer_type}_"
    inverse, scale = (getattr(rotary, prefix + name) for name in ("inv_freq", "attention_scaling"))
    return Frequencies(inverse, scale)


def from_embeddings(cos: Tensor, sin: Tensor, batch: int, dim: int) -> Tensor:
    """A row for each token, from a model's [B or 1,S,D]. Most hold each value twice."""
    halves = torch.cat((cos[..., : dim // 2], sin[..., : dim // 2]), dim=-1)
    return halves.expand(batch, -1, -1).flatten(0, 1)
