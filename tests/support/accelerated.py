"""Tiny random models under `accelerate`, each with an untouched twin that runs eager attention."""

import copy
import functools
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from tiny_models import COMMON, FAMILIES, HYBRID
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import tilewright as tw
from tilewright.integrations.transformers import accelerate
from tilewright.integrations.transformers._accelerate._stock import CACHE

SIZES = {
    **FAMILIES,
    "llama": {**FAMILIES["llama"], "attention_bias": True, "mlp_bias": True},
    "qwen2": {**HYBRID, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3_moe": {**FAMILIES["qwen3_moe"], "mlp_only_layers": [0]},
}
KNOWN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gpt_oss")
CALLS = ("gemm", "append_attention", "routed_moe", "rms_norm", "rope", "attention")


def randomised(build, device):
    """Norms and biases start as constants, which would hide a mix-up of them."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = build()
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device).eval()


def twins(family, device, attention="eager", **settings):
    """The accelerated model and its twin, for a test that may change them."""
    config = AutoConfig.for_model(family, **{**COMMON, **SIZES[family], **settings})
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    eager = randomised(lambda: AutoModelForCausalLM.from_config(config, **options), device)
    model = copy.deepcopy(eager)
    model.set_attn_implementation(attention)
    return accelerate(model), eager


shared_twins = functools.cache(twins)


def over(cache):
    return {CACHE: cache}


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


class _Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.order, self.in_library = [], False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (self.in_library or operator.is_view or "empty" in name or name == "_unsafe_view"):
            self.order.append(f"torch.{name}")
        return operator(*args, **(kwargs or {}))

    @property
    def calls(self):
        return Counter(name for name in self.order if name in CALLS)


@contextmanager
def work():
    """Lists in `order` the library's calls, and those of torch's operators that run a kernel."""
    seen = _Work()

    def watched(name, call, /, *args, **kwargs):
        seen.order.append(name)
        seen.in_library = True
        try:
            return call(*args, **kwargs)
        finally:
            seen.in_library = False

    with pytest.MonkeyPatch.context() as patch, seen:
        for name in CALLS:
            patch.setattr(tw, name, functools.partial(watched, name, getattr(tw, name)))
        yield seen
