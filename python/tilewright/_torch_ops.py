"""The calls as operators in torch.ops.tilewright, for compilers, tracers, autograd and autocast.

torch's dispatcher costs more than a whole direct call may, so only calls that need it come here.
The operators return new tensors: under them, `out` receives a copy.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.compiler import is_dynamo_compiling

from tilewright import _autocast, _gradients, _layouts, _outputs
from tilewright._declaration import Operation
from tilewright._parameters import Given, Kind, check_storage
from tilewright._weights import PackedWeights

_LIBRARY = torch.library.Library("tilewright", "DEF")
_OPS = torch.ops.tilewright


def call(operation: Operation, values: Sequence[Any]) -> Any:
    """What the public function does, given a value for each of the operation's parameters."""
    given = dict(zip(operation.parameters, values, strict=True))
    operation.check(given)
    for name, value in given.items():
        check_storage(name, value)
    out = given["out"]
    if out is not None:
        if given.get("out_dtype") not in (None, out.dtype):
            raise ValueError(
                f"out_dtype is {given['out_dtype']}, but must be left out or be {out.dtype}, "
                "as out is"
            )
        given["out_dtype"] = out.dtype
        if operation.written and not is_dynamo_compiling():  # Before anything is written.
            _check_out(operation, given, _outputs.layouts(operation, given | {"out": None})[0][0])

    with _autocast_unless(out):
        results = _invoke(operation, given)
    asked = [
        x for x, flag in zip(results, operation.outputs, strict=True) if not flag or given[flag]
    ]
    if out is not None:
        _check_out(operation, given, asked[0].shape)
        asked[0] = out.copy_(asked[0].view(out.shape))
    return _pack(asked)


def _check_out(operation: Operation, given: Given, shape: Sequence[int]) -> None:
    out, (name, first) = given["out"], next(iter(given.items()))
    if operation.batch_of_one:
        shape = (*(1,) * (out.dim() == 3), *shape[-2:])
    if out.shape != tuple(shape):
        raise ValueError(f"out has shape {list(out.shape)}, but must have {list(shape)}")
    if out.device != first.device:
        raise ValueError(f"out is on {out.device}, but must be on {first.device} with {name}")


def _autocast_unless(out: Tensor | None) -> AbstractContextManager[Any]:
    """As in torch, autocast leaves alone a call that is given its output."""
    if out is not None and torch.is_autocast_enabled(out.device.type):
        return torch.autocast(out.device.type, enabled=False)
    return nullcontext()


def _invoke(operation: Operation, given: Given) -> Sequence[Tensor]:
    operator, values = getattr(_OPS, operation.name).default, _to_schema(operation, given)
    if is_dynamo_compiling() or not operation.written or not _is_functionalizing():
        results = operator(*values)
    else:
        # torch.func.functionalize takes no operator of ours that writes, so this one writes copies.
        _check_written_apart(operation, given)
        names = (argument.name for argument in operator._schema.arguments)
        everything = auto_functionalized(operator, **dict(zip(names, values, strict=True)))
        count = len(operation.written)
        for name, copy in zip(operation.written, everything[-count:], strict=True):
            if copy is not None:
                given[name].copy_(copy)
        results = _pack(everything[:-count])
    return (results,) if len(operation.outputs) == 1 else results or ()


def _pack(outputs: Sequence[Any]) -> Any:
    """As a function returns them: None, the only one, or a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _is_functionalizing() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return {each.key() for each in transforms} == {torch._C._functorch.TransformType.Functionalize}


def _check_written_apart(operation: Operation, given: Given) -> None:
    """A functional graph writes a copy of each tensor, so the kernel would never see an overlap."""
    written = [given[name] for name in operation.written if given[name] is not None]
    if not any(torch._C._is_alias_of(*pair) for pair in itertools.combinations(written, 2)):  # type: ignore[attr-defined]
        return
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # It loads SymPy.

    values = [(given | {"backend": None})[name] for name in operation.parameters]
    if not free_unbacked_symbols([x for x in values if isinstance(x, Tensor)]):
        operation.native.list_operators("cpu", *_layouts.describe(values))


def _to_schema(operation: Operation, given: Given) -> list[Any]:
    values: list[Any] = []
    for name, kind in operation.schema.items():
        value = given.get(name)
        if kind is Kind.SCALE:
            values += [value, None] if isinstance(value, Tensor) else [None, value]
        elif kind is Kind.PACKING:
            w = given[operation.packings[name]]
            packed = isinstance(w, PackedWeights)
            values += (
                [w.format, w.k, w.scales, w.zeros, w.global_scale, w.order]
                if packed
                else [None] * 6
            )
        elif isinstance(value, PackedWeights):
            values.append(value.codes)
        elif value is None and name in operation.defaults:
            values.append(operation.defaults[name](given))
        else:
            values.append(bool(value) if kind is Kind.FLAG else value)
    return values


def _from_schema(operation: Operation, values: Sequence[Any]) -> Given:
    """torch leaves out the last values, if they are the defaults."""
    remaining, given = iter(values), Given()
    for name, kind in operation.schema.items():
        if kind is Kind.PACKING:
            fields: list[Any] = [next(remaining, None) for _ in range(6)]
            format, k, *parts = fields
            if any(field is not None for field in fields):
                weights = operation.packings[name]
                given[weights] = PackedWeights(format, k, given[weights], *parts)
            continue
        given[name] = next(remaining, operation.added.get(name))
        if kind is Kind.SCALE and (number := next(remaining, None)) is not None:
            if given[name] is not None:
                raise ValueError(f"{name} and {name}_value are both given, but only one may be")
            given[name] = number
    return given | {"out": given.get("out_dtype")}


def _declaration_of(operation: Operation, name: str) -> str:
    text = operation.schema[name].schema.format(name)
    if name in operation.written:
        text = text.replace("Tensor", f"Tensor({name}!)")
    if name in operation.added:
        text = ", ".join(f"{part}={operation.added[name]!r}" for part in text.split(", "))
    return text


def _schema_of(operation: Operation) -> str:
    parameters = (_declaration_of(operation, name) for name in operation.schema)
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(operation.outputs))})"


def define(operation: Operation) -> None:
    def results(given: Given, outputs: Sequence[Tensor]) -> Any:
        """An output that was not asked for is empty."""
        made, first = iter(outputs), next(iter(given.values()))
        return _pack(
            [
                next(made) if not flag or given[flag] else first.new_empty(0, dtype=torch.float32)
                for flag in operation.outputs
            ]
        )

    def real(*values: Any) -> Any:
        given = _from_schema(operation, values)
        return results(given, operation.native.run(*(given[x] for x in operation.parameters)))

    def fake(*values: Any) -> Any:
        given = _from_schema(operation, values)
        _check_written_apart(operation, given)
        outputs = [
            torch.empty_permuted(shape, order, dtype=dtype, device=values[0].device)
            for shape, order, dtype in _outputs.layouts(operation, given)
        ]
        return results(given, outputs)

    def autocast(*values: Any) -> Any:
        given = _autocast.cast(operation.autocast, _from_schema(operation, values))
        with torch._C._DisableAutocast():
            return operator(*_to_schema(operation, given))

    _define(operation.name, _schema_of(operation), real, fake)
    operator = getattr(_OPS, operation.name).default
    _LIBRARY.impl(operation.name, _gradients.refusal(operator), "Autograd", with_keyset=True)
    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(operation.name, autocast, key)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", fake, lib=_LIBRARY)


_define(
    "no_backward",
    "(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _gradients.no_backward,
    lambda gradient, name, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
