"""The kinds of argument that calls take: what each accepts, and its form in a torch op's schema.

A direct call declines what it cannot read, and these checks then word the error.
"""

import enum
from numbers import Integral, Real
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tilewright._weights import PARTS, PackedWeights

Scale = float | Tensor
Weights = Tensor | PackedWeights
Given = dict[str, Any]
"""A call's arguments, by name. The first is a tensor."""

REAL_DEVICES = ("cpu", "cuda")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_INTEGER = (int, Integral, torch.SymInt)
_NUMBER = (float, *_INTEGER, Real, torch.SymFloat)
_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(*FLOAT8, torch.float8_e8m0fnu),
    *(torch.bool, torch.int8, torch.int32, torch.int64),
)


class Kind(enum.Enum):
    """Its declaration in a schema, the types that it accepts, and those in words.

    A schema has no unions, so a scale is two parameters there. Packed weights give their
    codes in a tensor's place, and the rest of their fields as a PACKING.
    """

    TENSOR = "Tensor {0}", (Tensor,), "a torch.Tensor"
    OPTIONAL_TENSOR = "Tensor? {0}", (Tensor, NoneType), "a torch.Tensor or None"
    SCALE = (
        "Tensor? {0}, float? {0}_value",
        (Tensor, NoneType, *_NUMBER),
        "a float, a torch.Tensor or None",
    )
    WEIGHTS = "Tensor {0}", (Tensor, PackedWeights), "a torch.Tensor or PackedWeights"
    PACKING = (
        "str? {0}_format, SymInt? {0}_k, Tensor? {0}_scales, Tensor? {0}_zeros, "
        "Tensor? {0}_global_scale, Tensor? {0}_order",
        (),
        "",
    )
    NUMBER = "float {0}", _NUMBER, "a float"
    OPTIONAL_NUMBER = "float? {0}", (NoneType, *_NUMBER), "a float or None"
    INTEGER = "int {0}", _INTEGER, "an int"
    OPTIONAL_INTEGER = "int? {0}", (NoneType, *_INTEGER), "an int or None"
    FLAG = "bool {0}", (bool, *_INTEGER), "a bool"
    WINDOW = "SymInt[]? {0}", (tuple, list, NoneType), "a pair (left, right) of ints or None"
    BLOCK = "int[] {0}", (tuple, list), "a pair (rows, columns) of ints"
    NAME = "str? {0}", (str, NoneType), "a str or None"
    DTYPE = "ScalarType {0}", (torch.dtype,), "a torch.dtype"
    OPTIONAL_DTYPE = "ScalarType? {0}", (torch.dtype, NoneType), "a torch.dtype or None"

    def __init__(self, schema: str, types: tuple[type, ...], wanted: str) -> None:
        self.schema, self.types, self.wanted = schema, types, wanted


def check(
    name: str,
    kind: Kind,
    value: Any,
    devices: tuple[str, ...] = REAL_DEVICES,
    *,
    written: bool = False,
    takes_bytes: bool = False,
) -> None:
    """Raises TypeError for a wrong kind of object, and ValueError for one that C++ cannot read."""
    if not isinstance(value, kind.types):
        raise TypeError(f"{name} must be {kind.wanted}, not {_type_name(value)}") from None
    if isinstance(value, Tensor):
        _check_tensor(name, value, devices, written, takes_bytes)
    elif isinstance(value, PackedWeights):
        _check_packed(name, value, devices)
    elif isinstance(value, torch.dtype):
        _check_dtype(f"{name} is", value)
    elif isinstance(value, (tuple, list)):
        _check_pair(name, value, "(left, right)" if kind is Kind.WINDOW else "(rows, columns)")
    else:
        _check_width(name, value)


def _type_name(value: object) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def _check_packed(name: str, weights: PackedWeights, devices: tuple[str, ...]) -> None:
    if not isinstance(weights.format, str):
        raise TypeError(f"{name}.format must be a str, not {_type_name(weights.format)}") from None
    check(f"{name}.k", Kind.INTEGER, weights.k)
    for part in PARTS:
        tensor = getattr(weights, part)
        if isinstance(tensor, Tensor):
            _check_memory(f"{name}.{part}", tensor, devices)
            if tensor.dtype != torch.uint8:
                _check_dtype(f"{name}.{part} has dtype", tensor.dtype)
        elif tensor is not None or part in ("codes", "scales"):
            check(f"{name}.{part}", Kind.TENSOR, tensor)


def _check_memory(name: str, tensor: Tensor, devices: tuple[str, ...]) -> None:
    if tensor.is_nested:
        raise ValueError(f"{name} is a nested tensor, but must be a plain one") from None
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} has layout {tensor.layout}, but must be dense") from None
    if tensor.device.type not in devices:
        raise ValueError(f"{name} is on {tensor.device}, but must be on cpu or cuda") from None


def _check_tensor(
    name: str, tensor: Tensor, devices: tuple[str, ...], written: bool, takes_bytes: bool
) -> None:
    _check_memory(name, tensor, devices)
    if not (takes_bytes and tensor.dtype == torch.uint8):
        _check_dtype(f"{name} has dtype", tensor.dtype)
    if written and not is_dynamo_compiling() and tensor.is_neg():
        raise ValueError(f"{name} is a lazily negated view, but must be plain memory") from None


def check_storage(name: str, value: Any) -> None:
    """Raises for a tensor whose storage has been freed or shrunk under it."""
    if isinstance(value, PackedWeights):
        for part, tensor in value.tensors().items():
            check_storage(f"{name}.{part}", tensor)
    if (
        is_dynamo_compiling()
        or torch._C._get_tracing_state()
        or type(value) not in (Tensor, Parameter)
    ):
        return
    if not torch._C._has_storage(value) or torch._is_functional_tensor(value) or not value.numel():
        return
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    reach = (value.storage_offset() + last + 1) * value.element_size()
    if reach > (held := value.untyped_storage().nbytes()):
        raise ValueError(f"{name} spans {reach} bytes of its storage, which has only {held}")


def _check_dtype(subject: str, dtype: torch.dtype) -> None:
    if dtype == torch.uint8:
        raise ValueError(
            f"{subject} {dtype}, which only the caches of sparse attention may have; "
            "4-bit codes go through pack_weights"
        ) from None
    if dtype not in _DTYPES:
        raise ValueError(
            f"{subject} {dtype}, which no call takes: data must be float16, bfloat16, float32, "
            "float8_e4m3fn, float8_e5m2 or int8, indices int32 or int64, and masks bool or float"
        ) from None


def _check_pair(name: str, pair: Any, sides: str) -> None:
    if len(pair) != 2:
        raise ValueError(f"{name} is {pair}, but must be a pair {sides}") from None
    for side in pair:
        if not isinstance(side, _INTEGER):
            raise TypeError(f"{name} must hold ints, not {_type_name(side)}") from None
        _check_width(name, side)


def _check_width(name: str, value: object) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} has {value.bit_length()} bits, but must fit an int64") from None
