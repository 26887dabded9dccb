"""The calls as operators in torch.ops.tilewright, for compilers, tracers and autograd.

torch's dispatcher costs more than a whole direct call may, so only calls that need it come here.
The operators that return tensors are functional: under them, `out` receives a copy.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.compiler import is_dynamo_compiling

from tilewright import _autocast, _calls, _gradients, _layouts, _outputs
from tilewright._calls import Call, Inputs
from tilewright._parameters import Kind, check, check_storage

_LIBRARY = torch.library.Library("tilewright", "DEF")
_OPS = torch.ops.tilewright


def attend(
    call: Call, inputs: Inputs, out: Tensor | None, return_lse: bool, backend: str | None
) -> Any:
    check("return_lse", Kind.FLAG, return_lse)
    _check(call, inputs, out, backend)
    q, v = inputs[0], inputs[2]
    if out is not None:
        _check_out(out, (*q.shape[:-1], v.shape[-1]), "q", q)
    dtype = None if out is None else out.dtype
    operator = getattr(_OPS, call.name)
    with _autocast_unless(out):
        result, lse = operator(*_to_schema(call, inputs), backend, dtype, bool(return_lse))
    if out is not None:
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def write_kv_cache(inputs: Inputs, backend: str | None) -> None:
    _check(_calls.WRITE_KV_CACHE, inputs, None, backend)
    values = (*_to_schema(_calls.WRITE_KV_CACHE, inputs), backend)
    if is_dynamo_compiling() or not _is_functionalizing():
        _OPS.write_kv_cache(*values)
        return
    # torch.func.functionalize takes no operator of ours that writes, so it gets one that copies.
    _check_caches(inputs)
    operator = _OPS.write_kv_cache.default
    names = (argument.name for argument in operator._schema.arguments)
    _, *copies = auto_functionalized(operator, **dict(zip(names, values, strict=True)))
    for cache, copy in zip(inputs[2:4], copies, strict=True):
        cache.copy_(copy)


def _is_functionalizing() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return {each.key() for each in transforms} == {torch._C._functorch.TransformType.Functionalize}


def _check_caches(inputs: Inputs) -> None:
    """A functional graph writes a copy of each cache, so the kernel would never see an overlap."""
    if not torch._C._is_alias_of(inputs[2], inputs[3]):  # type: ignore[attr-defined]
        return
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # It loads SymPy.

    if not free_unbacked_symbols([x for x in inputs if isinstance(x, Tensor)]):
        layouts = tuple(_layouts.describe(inputs))
        _calls.WRITE_KV_CACHE.list_operators(layouts, None, None, None, "cpu")


def multiply(call: Call, inputs: Inputs, out: Tensor | None, backend: str | None) -> Tensor:
    """The last input of each product is its output's type."""
    _check(call, inputs, out, backend)
    if out is not None:
        if inputs[-1] not in (None, out.dtype):
            raise ValueError(
                f"out_dtype is {inputs[-1]}, but must be left out or be {out.dtype}, as out is"
            )
        inputs = (*inputs[:-1], out.dtype)
    with _autocast_unless(out):
        result: Tensor = getattr(_OPS, call.name)(*_to_schema(call, inputs), backend)
    if out is None:
        return result
    # Grouped rows may carry a leading 1, whatever `a` does.
    leading = (1,) * (out.dim() == 3)
    shape = (*leading, *result.shape[-2:]) if call is _calls.GROUPED_GEMM else tuple(result.shape)
    _check_out(out, shape, next(iter(call.parameters)), inputs[0])
    return out.copy_(result.view(shape))


def make_pair(call: Call, inputs: Inputs, backend: str | None) -> tuple[Tensor, Tensor]:
    _check(call, inputs, None, backend)
    first, second = getattr(_OPS, call.name)(*_to_schema(call, inputs), backend)
    return first, second


def _check(call: Call, inputs: Inputs, out: Tensor | None, backend: str | None) -> None:
    call.check(inputs, out, backend)
    for name, value in zip((*call.parameters, "out"), (*inputs, out), strict=True):
        check_storage(name, value)


def _autocast_unless(out: Tensor | None) -> AbstractContextManager[Any]:
    """As in torch, autocast leaves alone a call that is given its output."""
    if out is not None and torch.is_autocast_enabled(out.device.type):
        return torch.autocast(out.device.type, enabled=False)
    return nullcontext()


def _check_out(out: Tensor, shape: tuple[int, ...], name: str, first: Tensor) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must have {list(shape)}")
    if out.device != first.device:
        raise ValueError(f"out is on {out.device}, but must be on {first.device} with {name}")


def _to_schema(call: Call, inputs: Inputs) -> list[Any]:
    values: list[Any] = []
    for kind, value in zip(call.parameters.values(), inputs, strict=True):
        if kind is Kind.SCALE:
            values += [value, None] if isinstance(value, Tensor) else [None, value]
        else:
            values.append(bool(value) if kind is Kind.FLAG else value)
    return values


def _from_schema(call: Call, values: Sequence[Any]) -> Inputs:
    remaining = iter(values)
    inputs = []
    for kind in call.parameters.values():
        value = next(remaining)
        if kind is Kind.SCALE:
            number = next(remaining)
            value = number if value is None else value
        inputs.append(value)
    return tuple(inputs)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", fake, lib=_LIBRARY)


def _declare(call: Call) -> str:
    inputs = (kind.value.format(name) for name, kind in call.parameters.items())
    return f"{', '.join(inputs)}, str? backend"


def _define_call(
    call: Call, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    _define(call.name, schema, real, fake)
    operator = getattr(_OPS, call.name).default
    _LIBRARY.impl(call.name, _gradients.refusal(operator), "Autograd", with_keyset=True)

    def autocast(*values: Any) -> Any:
        values = _autocast.cast(call.autocast, values)
        with torch._C._DisableAutocast():
            return operator(*values)

    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(call.name, autocast, key)


def _define_attention(call: Call) -> None:
    def fake(*values: Any) -> tuple[Tensor, Tensor]:
        q, _, v, *_, dtype, return_lse = values
        lse = _outputs.new_lse(q) if return_lse else q.new_empty(0, dtype=torch.float32)
        return _outputs.new_output(q, v, dtype), lse

    def real(*values: Any) -> tuple[Tensor, Tensor]:
        *inputs, backend, _, return_lse = values
        out, lse = fake(*values)
        call.run(_from_schema(call, inputs), out, lse if return_lse else None, backend)
        return out, lse

    schema = f"({_declare(call)}, ScalarType? out_dtype, bool return_lse) -> (Tensor, Tensor)"
    _define_call(call, schema, real, fake)


def _define_write_kv_cache(call: Call) -> None:
    def real(*values: Any) -> None:
        *inputs, backend = values
        call.run(_from_schema(call, inputs), None, None, backend)
        torch.autograd.graph.increment_version(inputs[2:4])

    def fake(*values: Any) -> None:
        _check_caches(_from_schema(call, values))

    _define_call(call, f"({_declare(call)}) -> ()", real, fake)


def _define_function(call: Call, outputs: int) -> None:
    """For a call whose inputs say all about its outputs, of which it has one or two."""

    def fake(*values: Any) -> Any:
        made = call.new_outputs(_from_schema(call, values))
        return made if outputs == 2 else made[0]

    def real(*values: Any) -> Any:
        inputs = _from_schema(call, values)
        made = call.new_outputs(inputs)
        call.run(inputs, *made, values[-1])
        return made if outputs == 2 else made[0]

    results = "(Tensor, Tensor)" if outputs == 2 else "Tensor"
    _define_call(call, f"({_declare(call)}) -> {results}", real, fake)


_define(
    "no_backward",
    "(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _gradients.no_backward,
    lambda gradient, name, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
_define_attention(_calls.ATTENTION)
_define_attention(_calls.VARLEN_ATTENTION)
_define_attention(_calls.PAGED_ATTENTION)
_define_write_kv_cache(_calls.WRITE_KV_CACHE)
_define_function(_calls.MERGE_ATTENTION, outputs=2)
_define_function(_calls.GEMM, outputs=1)
_define_function(_calls.GROUPED_GEMM, outputs=1)
_define_function(_calls.MOE, outputs=1)
_define_function(_calls.QUANTIZE, outputs=2)
