"""A static cache's sliding layer, in a form that a CUDA graph can fill."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers._accelerate._stock import is_capturing


class RingLayer(StaticSlidingWindowLayer):
    """Key j is in row j % max_cache_len, and the only count of the keys is on the device.

    transformers' layer counts on the host, and shifts every row at each step once it is full. The
    methods here serve a model's own code, to which this layer looks like that one. They wait for
    the device.
    """

    cumulative_length: Any  # A tensor.

    @classmethod
    def convert(cls, layer: Any) -> None:
        seen = layer.cumulative_length_int
        if seen > layer.max_cache_len:
            if is_capturing(layer.keys.device):
                raise UnsupportedError("run one step over this cache before you capture one")
            for x in (layer.keys, layer.values):
                x.copy_(x.roll(seen, dims=2))
            layer.cumulative_length.fill_(seen)
        del layer.cumulative_length_int
        layer.__class__ = cls

    @property
    def cumulative_length_int(self) -> int:
        return int(self.cumulative_length)

    @cumulative_length_int.setter
    def cumulative_length_int(self, length: int) -> None:
        self.cumulative_length.fill_(length)

    def get_seq_length(self) -> Any:
        length = self.cumulative_length
        return length.clone() if is_capturing(length.device) else int(length)

    def crop(self, tokens_to_remove: int) -> None:
        layer: Any = StaticLayer  # Older releases cannot crop one.
        layer.crop(self, tokens_to_remove)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, past = self.max_cache_len, int(self.cumulative_length)
        end = past + key_states.shape[2]
        if end <= rows:
            return StaticLayer.update(self, key_states, value_states)
        order = torch.arange(max(past - rows + 1, 0), end, device=key_states.device) % rows

        def extend(ring: Any, new: Tensor) -> Tensor:
            whole = torch.cat((ring.index_select(2, order[: -new.shape[2]]), new), dim=2)
            ring.index_copy_(2, order[-rows:], whole[:, :, -rows:])
            return whole

        extended = extend(self.keys, key_states), extend(self.values, value_states)
        self.cumulative_length.fill_(end)
        return extended
