"""Sends a call straight to the library if it can go there, and through torch's dispatcher if not.

This is the hot path: every line here is paid for on every call.
"""

from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads, is_grad_enabled
from torch._C import _increment_version, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tilewright import _torch_ops
from tilewright._calls import (
    FLOAT8,
    MERGE_ATTENTION,
    WRITE_KV_CACHE,
    Call,
    Inputs,
    new_lse,
    new_output,
)
from tilewright._parameters import Kind, check


def _is_direct(operands: Inputs) -> bool:
    """Whether each tensor's memory holds its values, and nothing is recording what is done."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return False
    for operand in operands:
        if operand is None:
            continue
        kind = type(operand)
        if kind is Tensor or kind is Parameter:
            if operand.is_neg() or (operand.requires_grad and is_grad_enabled()):
                return False
        elif kind is not float and kind is not int:
            return False
    return True


def _explain(error: Exception, call: Call, inputs: Inputs, out: Any, backend: Any) -> None:
    """Raises a better error than the one caught, if there is one."""
    call.check(inputs, out, backend)
    if isinstance(error, MemoryError):
        raise torch.OutOfMemoryError(f"no memory for the workspace of {call.name}: {error}")


def attend(
    call: Call,
    inputs: tuple[Any, ...],
    operands: Inputs,
    out: Tensor | None,
    return_lse: bool,
    backend: str | None,
) -> Any:
    """`operands` are the arguments that may be tensors."""
    if type(return_lse) is not bool:
        check("return_lse", Kind.FLAG, return_lse)
    if not _is_direct(operands):
        return _torch_ops.attend(call, inputs, out, return_lse, backend)
    try:
        q = inputs[0]
        if out is not None:
            result = out
        elif inputs[1].shape == inputs[2].shape and q.dtype not in FLOAT8:
            result = empty_like(q)  # What new_output gives when K and V match, in half the time.
        else:
            result = new_output(q, inputs[2])
        lse = new_lse(q) if return_lse else None
        call.run(*inputs + (result, lse, backend, get_num_threads()))
    except Exception as error:
        _explain(error, call, inputs, out, backend)
        raise
    if out is not None:
        _increment_version((out,))
    return (result, lse) if return_lse else result


def write_kv_cache(inputs: Inputs, backend: str | None) -> None:
    if not _is_direct(inputs):
        _torch_ops.write_kv_cache(inputs, backend)
        return
    try:
        WRITE_KV_CACHE.run(*inputs, backend, get_num_threads())
    except Exception as error:
        _explain(error, WRITE_KV_CACHE, inputs, None, backend)
        raise
    _increment_version(inputs[2:4])


def merge_attention(inputs: Inputs, backend: str | None) -> tuple[Tensor, Tensor]:
    if not _is_direct(inputs):
        return _torch_ops.merge_attention(inputs, backend)
    try:
        out, lse = empty_like(inputs[0]), empty_like(inputs[1])
        MERGE_ATTENTION.run(*inputs, out, lse, backend, get_num_threads())
    except Exception as error:
        _explain(error, MERGE_ATTENTION, inputs, None, backend)
        raise
    return out, lse
