"""Sends a call straight to the library if it can go there, and through torch's dispatcher if not.

This is the hot path: every line here is paid for on every call. The library declines whatever is
unusual, a wrong kind of object included, so the second route also words those errors.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright import _torch_ops
from tilewright._calls import WRITE_KV_CACHE, Call, Inputs


def attend(
    call: Call, inputs: Inputs, out: Tensor | None, return_lse: bool, backend: str | None
) -> Any:
    if not is_dynamo_compiling():
        result = call.direct(inputs, out, return_lse, backend)
        if result is not NotImplemented:
            return result
    return _torch_ops.attend(call, inputs, out, return_lse, backend)


def write_kv_cache(inputs: Inputs, backend: str | None) -> None:
    if is_dynamo_compiling() or WRITE_KV_CACHE.direct(inputs, None, False, backend) is not None:
        _torch_ops.write_kv_cache(inputs, backend)


def multiply(call: Call, inputs: Inputs, out: Tensor | None, backend: str | None) -> Tensor:
    if not is_dynamo_compiling():
        result: Tensor = call.direct(inputs, out, False, backend)
        if result is not NotImplemented:
            return result
    return _torch_ops.multiply(call, inputs, out, backend)


def make_pair(call: Call, inputs: Inputs, backend: str | None) -> tuple[Tensor, Tensor]:
    if not is_dynamo_compiling():
        result: tuple[Tensor, Tensor] = call.direct(inputs, None, True, backend)
        if result is not NotImplemented:
            return result
    return _torch_ops.make_pair(call, inputs, backend)
