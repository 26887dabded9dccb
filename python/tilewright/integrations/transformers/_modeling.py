"""What the file that defines an attention layer says about the models around that layer."""

import inspect
import sys
from functools import cache

import torch
from transformers import PreTrainedModel


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_eager_attention(layer: type) -> bool:
    return hasattr(sys.modules[layer.__module__], "eager_attention_forward")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_input_of_other_parts(layer: type, keyword: str) -> bool:
    """Whether a model declares this argument, and its `eager` attention does not."""
    return keyword in _other_inputs(layer.__module__)


@cache
def _other_inputs(file: str) -> set[str]:
    defined = vars(sys.modules[file])
    if "eager_attention_forward" not in defined:
        return set()
    classes = [x for x in defined.values() if isinstance(x, type) and x.__module__ == file]
    forwards = [x.forward for x in classes if issubclass(x, PreTrainedModel)]
    inputs = {name for forward in forwards for name in inspect.signature(forward).parameters}
    return inputs - set(inspect.signature(defined["eager_attention_forward"]).parameters)
