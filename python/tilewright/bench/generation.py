"""Random-weight models of well-known shapes, and the time and memory of `generate` on them."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

DECODE_STEPS = 16

# Llama-3-8B and Qwen3-30B-A3B.
_SHAPES: dict[str, dict[str, int]] = {
    "llama": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3_moe": {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
    },
}
_CPU_SHRINKS_BY = 8


@dataclass(frozen=True)
class Batch:
    name: str
    family: str
    lengths: tuple[int, ...]  # Shorter prompts are padded on the left.

    def prompts(self, vocabulary: int, device: torch.device) -> dict[str, Tensor]:
        longest = max(self.lengths)
        mask = torch.arange(longest, 0, -1) <= torch.tensor(self.lengths)[:, None]
        ids = torch.randint(1, vocabulary, mask.shape, generator=torch.Generator().manual_seed(0))
        return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def build(family: str, layers: int, device: torch.device) -> Any:
    """With transformers' default attention and experts. The weights are made on the device."""
    on_cpu = device.type == "cpu"
    sizes = _SHAPES[family]
    if on_cpu:
        sizes = {name: max(size // _CPU_SHRINKS_BY, 1) for name, size in sizes.items()}
    if family == "qwen3_moe":
        sizes = {**sizes, "num_experts_per_tok": 8, "norm_topk_prob": True}
    config = AutoConfig.for_model(
        family,
        **sizes,
        head_dim=128,
        num_hidden_layers=layers,
        max_position_embeddings=32768,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        dtype = torch.float32 if on_cpu else torch.bfloat16
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


class Generation:
    """One greedy `generate`. It waits for the device only at the first and the last logits."""

    def __init__(self, model: Any, prompts: dict[str, Tensor]) -> None:
        self._device = model.device
        self._steps = itertools.count()
        self._times = [self._now()]
        model.generate(
            **prompts,
            max_new_tokens=DECODE_STEPS + 1,
            do_sample=False,
            logits_processor=[self._watch],
        )
        start, first, last = self._times
        self.prefill_seconds, self.decode_seconds = first - start, last - first

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _watch(self, _: Tensor, logits: Tensor) -> Tensor:
        step = next(self._steps)
        if step == 0:
            self.first_logits = logits
        if step in (0, DECODE_STEPS):
            self._times.append(self._now())
        return logits


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that torch has allocated during `work`, beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile is not None and profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in changes)))
