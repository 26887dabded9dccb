"""The one source of randomness behind a case."""

import random
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOATS = (FP16, BF16, FP32)

T = TypeVar("T")


class Dice:
    """Choices and tensors for one device, all of which follow from the seed."""

    def __init__(self, seed: str, device: torch.device) -> None:
        self.device = device
        self.random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(self.seed())

    def seed(self) -> int:
        return self.random.randrange(1 << 31)

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def sized(self, *, cpu: T, gpu: T) -> T:
        return cpu if self.device.type == "cpu" else gpu

    def index_dtype(self) -> torch.dtype:
        return self.pick(torch.int32, torch.int64)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = FP32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype).to(self.device)

    def uniform(self, shape: Sequence[int], low: float, high: float) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=self._generator)).to(self.device)
