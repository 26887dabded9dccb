"""Tells whether a module, and the call that it is in, are as transformers and torch made them."""

import inspect
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules
from transformers import LlamaModel

# The keyword and the field that hold the cache.
CACHE = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# Where the `kernels` package is installed, transformers wraps some of its code in that one's.
# `register` wraps some too.
_PACKAGES = map(
    sys.modules.get, ("torch", "transformers", "kernels", "tilewright.integrations.transformers")
)
_FOLDERS = [Path(each.__file__).parent for each in _PACKAGES if each and each.__file__]
_RECORDER = "transformers.utils.output_capturing"


def class_name(module: Any) -> str:
    kind: Any = type(module)
    return _full_name(kind)


@cache
def _full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@lru_cache(maxsize=1024)
def is_stock_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, was written in torch or transformers."""
    if isinstance(function, torch.nn.Module):
        return stock_name(function) is not None
    code = getattr(function, "__code__", None)
    if code is None or not any(map(Path(code.co_filename).is_relative_to, _FOLDERS)):
        return False
    return not hasattr(function, "__wrapped__") or is_stock_code(function.__wrapped__)


def has_hooks(module: Any) -> bool:
    """The hooks with which transformers records outputs do not count: calls ask for those."""
    after = module._forward_hooks
    if after and any(getattr(hook, "__module__", "") != _RECORDER for hook in after.values()):
        return True
    return bool(module._forward_pre_hooks)


def stock_name(module: Any) -> str | None:
    """The full name of a module's class, if calling it would run that class's own code alone."""
    if module is None or "forward" in module.__dict__ or has_hooks(module):
        return None
    kind: Any = type(module)
    return _full_name(kind) if is_stock_code(kind.forward) else None


def has_stock_update(cache: Any) -> bool:
    """Of a cache or one of its layers. Code that compresses or evicts keys patches it."""
    return "update" not in vars(cache) and is_stock_code(type(cache).update)


def is_plain_call() -> bool:
    """Whether nothing traces, transforms or hooks every module."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
    )


def is_plain_input(x: Any) -> bool:
    """Whether our kernels take these activations, and a linear layer would keep their type."""
    if type(x) is not Tensor or x.dtype not in FLOATS or not (x.is_cuda or x.is_cpu):
        return False
    if (x.requires_grad and torch.is_grad_enabled()) or x.is_nested or x.numel() == 0:
        return False
    device = "cuda" if x.is_cuda else "cpu"
    return not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == x.dtype


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
