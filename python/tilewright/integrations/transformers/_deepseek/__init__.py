"""Runs the attention layers of DeepSeek V3.2 and V4 on the sparse kernels.

Their own code scores every pair of tokens and builds a mask of its picks, before any attention
function is called. So each layer's `forward` is wrapped. A call that the wrapper does not fully
understand goes on to the layer's own code, and from there to dense attention under that mask.
"""

import importlib
import inspect
from functools import cache, wraps
from typing import Any

from tilewright.integrations.transformers._deepseek._call import IS_KNOWN_RELEASE, read_call

_MODULES = {"deepseek_v32": "_v32", "deepseek_v4": "_v4"}


def take_over_sparse_layers(config: Any) -> None:
    """For every model of this config's type, while its implementation is "tilewright"."""
    if IS_KNOWN_RELEASE and config.model_type in _MODULES:
        _wrap(_MODULES[config.model_type])


@cache
def _wrap(name: str) -> None:
    model = importlib.import_module(f"{__name__}.{name}")
    stock = model.LAYER.forward
    names = tuple(inspect.signature(stock).parameters)[1:]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False)) | kwargs
        call = read_call(self, inputs) if type(self) is model.LAYER else None
        out = None if call is None else model.attend(self, call)
        if out is not None:
            return out, None
        model.hand_back(self, inputs)
        return stock(self, *args, **kwargs)

    model.LAYER.forward = forward
