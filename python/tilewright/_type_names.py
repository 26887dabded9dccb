"""The words for element types in flags and files. A type is held as torch's name for it."""

from collections.abc import Collection
from typing import NamedTuple


class _Type(NamedTuple):
    short: str
    bytes: int
    amd: tuple[str, ...] = ()  # AMD's words for its nearest format, which differs from this one.


_TYPES = {
    "float16": _Type("fp16", 2),
    "bfloat16": _Type("bf16", 2),
    "float32": _Type("fp32", 4),
    "float8_e4m3fn": _Type("e4m3", 1, ("fp8", "float8e4b8")),
    "float8_e5m2": _Type("e5m2", 1, ("bf8", "float8e5b16")),
    "int8": _Type("int8", 1),
    "int32": _Type("int32", 4),
}
WIDE_FLOATS = ("float16", "bfloat16", "float32")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
PACKED = {"int4": 128, "mxfp4": 32, "nvfp4": 16}
"""The formats of 4-bit weights, and the usual size of their groups."""
AMD_TYPES = {word for each in _TYPES.values() for word in each.amd}


def type_named(word: str, among: Collection[str] = _TYPES) -> str:
    """The type that a user's word names, in any case. Raises ValueError with the choices."""
    for name in among:
        if word.lower() in (name, _TYPES[name].short, *_TYPES[name].amd):
            return name
    words = [word for name in among for word in (_TYPES[name].short, *_TYPES[name].amd)]
    raise ValueError(f"must be one of {', '.join(words)}")


def weights_named(word: str) -> str:
    """The same for weights, which may also be in a 4-bit format."""
    try:
        return word.lower() if word.lower() in PACKED else type_named(word)
    except ValueError as error:
        raise ValueError(f"{error}, {', '.join(PACKED)}") from None


def short_name(dtype: str) -> str:
    return dtype if dtype in PACKED else _TYPES[dtype].short


def item_bytes(dtype: str) -> int:
    return _TYPES[dtype].bytes
