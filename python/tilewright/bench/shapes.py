"""Reads shapes from YAML or JSON files and from flags. The built-in ones take the same path."""

import dataclasses
import json
import math
import reprlib
import types
import typing
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import yaml

from tilewright.bench import SUITES
from tilewright.bench.suite import S, Suite

LARGEST_FILE = 1 << 18
LARGEST_NUMBER = 1 << 29
DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_DTYPE_SPELLINGS = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_FREE_TEXT = ("name", "group", "versus")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in result:
            raise ValueError(f"the key {name!r} is given twice")
        result[name] = value
    return result


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, since YAML's own guesses turn 010 into 8 and 1e-2 into a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = _mapping(
            (self.construct_scalar(key), self.construct_object(value, deep))
            for key, value in node.value
        )
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise ValueError("<< must merge a mapping, or a list of them")
            mapping = defaults | mapping
        return mapping


def built_in(suite: Suite[S], device: torch.device) -> list[S]:
    suffix = "_cpu" if device.type == "cpu" else ""
    return from_file(suite, Path(__file__).parent / "workloads" / f"{suite.name}{suffix}.yaml")


def from_file(suite: Suite[S], path: Path) -> list[S]:
    """The file holds a list of shapes, or one shape, or a list under each suite's name."""
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    try:
        if len(data) > LARGEST_FILE:
            raise ValueError(f"a file of shapes may have at most {LARGEST_FILE >> 10} KiB")
        if path.suffix.lower() == ".json":
            entries = json.loads(data, object_pairs_hook=_mapping)
        else:
            entries = yaml.load(data, _Loader)
        if isinstance(entries, dict):
            entries = entries.get(suite.name) if entries.keys() & set(SUITES) else [entries]
        if not isinstance(entries, list) or not entries:
            raise ValueError(f"found no list of {suite.name} shapes")
        return [_shape(suite, entry, f"{path.stem}-{n}") for n, entry in enumerate(entries, 1)]
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def from_flag(suite: Suite[S], text: str, number: int) -> S:
    """The text is a YAML mapping without its braces, and may have = in place of a colon."""
    try:
        entry = yaml.load(f"{{{text.replace('=', ': ')}}}", _Loader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"--shape must be KEY=VALUE,KEY=VALUE,..., not {text!r}") from None
    return _shape(suite, entry, f"shape-{number}")


def _shape(suite: Suite[S], entry: object, name: str) -> S:
    if not isinstance(entry, dict):
        raise ValueError(f"a shape must have keys and values, not be {reprlib.repr(entry)}")
    given = {"name": name} | {key: value for key, value in entry.items() if not _is_null(value)}
    fields = {field.name: field for field in dataclasses.fields(suite.shape_type)}
    try:
        if unknown := [key for key in entry if key not in fields]:
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(fields)}")
        required = (key for key, field in fields.items() if field.default is dataclasses.MISSING)
        if missing := [key for key in required if key not in given]:
            raise ValueError(f"needs {', '.join(missing)}")
        values = {key: _convert(key, value, fields[key].type) for key, value in given.items()}
        return suite.shape_type(**values)
    except ValueError as error:
        raise ValueError(f"shape {reprlib.repr(given['name'])}: {error}") from None


def _is_null(value: object) -> bool:
    return value is None or value in ("", "~", "null")


def _convert(key: str, value: object, kind: Any) -> Any:
    if isinstance(kind, types.UnionType):  # With None, which is the same as leaving the key out.
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is tuple:
        parts = typing.get_args(kind)
        if parts[-1] is ... and isinstance(value, list):
            parts = parts[:1] * len(value)
        if not isinstance(value, list) or len(value) != len(parts) or not value:
            needed = (
                "a list of lists"
                if parts and parts[-1] is ...
                else f"a list of {len(parts) or 'items'}"
            )
            raise ValueError(f"{key} has {reprlib.repr(value)} where it needs {needed}")
        return tuple(_convert(key, item, part) for item, part in zip(value, parts, strict=True))

    read, needed = _SCALARS[kind]
    try:
        if not isinstance(value, list | dict):
            text = str(value).strip()
            return read(text if key in _FREE_TEXT else text.lower())
    except (ValueError, KeyError):
        pass
    raise ValueError(f"{key} is {reprlib.repr(value)}, but must be {needed}")


def _line(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError(text)
    return text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _count(text: str) -> int:
    # Spreadsheets write 64.0 for 64, but 1.000 may be a thousand.
    if not 1 <= (number := int(text.removesuffix(".0"))) <= LARGEST_NUMBER:
        raise ValueError(text)
    return number


_SCALARS: dict[type, tuple[Callable[[str], object], str]] = {
    str: (_line, "one line of text"),
    float: (_finite, "a number"),
    int: (_count, f"a whole number from 1 to {LARGEST_NUMBER}"),
    bool: (lambda text: _FLAGS[text], "true or false"),
    torch.dtype: (lambda text: _DTYPE_SPELLINGS[text], f"one of {', '.join(DTYPES)}"),
}


def as_entry(shape: Any) -> dict[str, Any]:
    """A shape as the keys and values that would give it again."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    return {key: names.get(value, value) for key, value in vars(shape).items() if value is not None}


def as_flag(shape: Any) -> str:
    """A shape as the text of --shape, without its name and its defaults."""
    usual = {field.name: field.default for field in dataclasses.fields(shape)}
    return ",".join(
        f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', "")
        for key, value in as_entry(shape).items()
        if key not in _FREE_TEXT and getattr(shape, key) != usual[key]
    )
