"""Reads shapes from YAML or JSON files and from flags. The built-in ones take the same path."""

import dataclasses
import json
import math
import re
import reprlib
import types
import typing
import unicodedata
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch

from tilewright._files import YamlMapping, parse_yaml, read_limited, read_yaml
from tilewright._type_names import FLOAT8, WIDE_FLOATS, short_name, type_named
from tilewright.bench import SUITES
from tilewright.bench.suite import OperandType, S, Suite

LARGEST_FILE = 1 << 18
LARGEST_NUMBER = 1 << 29
_FLOATS = (*WIDE_FLOATS, *FLOAT8)
_DTYPES = (*_FLOATS, "int8")
_FREE_TEXT = ("name", "group", "versus")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_QUOTED_OR_EQUALS = re.compile(r"""((?<!\w)(?:'[^']*'|"[^"]*"))|=""")


def built_in(suite: Suite[S], device: torch.device) -> list[S]:
    suffix = "_cpu" if device.type == "cpu" else ""
    return from_file(suite, Path(__file__).parent / "workloads" / f"{suite.name}{suffix}.yaml")


def from_file(suite: Suite[S], path: Path) -> list[S]:
    """The file holds a list of shapes, or one shape, or a list under each suite's name."""
    if path.suffix.lower() == ".json":
        document = _read_json(path)
    else:
        document = read_yaml(path, as_text=True, most_bytes=LARGEST_FILE)
    try:
        entries = enumerate(_entries(document, suite.name), 1)
        return [_shape(suite, entry, f"{path.stem}-{number}") for number, entry in entries]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_json(path: Path) -> object:
    def mapping(pairs: Iterable[tuple[str, object]]) -> YamlMapping:
        result = YamlMapping()
        for key, value in pairs:
            if (name := key.strip().lower()) in result:
                raise ValueError(f"the key {name!r} is given twice")
            result[name] = value
        return result

    data = read_limited(path, LARGEST_FILE)
    try:
        return json.loads(data, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _entries(document: object, suite: str) -> list[object]:
    if isinstance(document, YamlMapping):
        if document.keys().isdisjoint(SUITES):
            return [document]
        for key in document:  # Its shapes or its setting would be dropped without a word.
            if key not in SUITES and (
                key not in document.anchors or get_close_matches(key, SUITES, cutoff=0.8)
            ):
                raise ValueError(f"unknown key {key!r}; the suites are {', '.join(SUITES)}")
        document = document.get(suite)
    if not isinstance(document, list) or not document:
        raise ValueError(f"found no list of {suite} shapes")
    return document


def from_flag(suite: Suite[S], text: str, number: int) -> S:
    """The text is a YAML mapping without its braces, and may have = in place of a colon."""
    pairs = _QUOTED_OR_EQUALS.sub(lambda found: found[1] or ": ", text)
    try:
        entry = parse_yaml(f"{{{pairs}}}".encode(), repr(text), as_text=True)
    except ValueError as error:
        raise ValueError(f"--shape must be KEY=VALUE,KEY=VALUE,..., not {error}") from None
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
    return unicodedata.normalize("NFC", text)  # Names that look the same must match.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _count(text: str) -> int:
    # Spreadsheets write 64.0 for 64, but 1.000 may be a thousand.
    if not 1 <= (number := int(text.removesuffix(".0"))) <= LARGEST_NUMBER:
        raise ValueError(text)
    return number


def _type_among(names: tuple[str, ...]) -> tuple[Callable[[str], object], str]:
    needed = f"one of {', '.join(map(short_name, names))}"
    return lambda text: getattr(torch, type_named(text, names)), needed


_SCALARS: dict[object, tuple[Callable[[str], object], str]] = {
    str: (_line, "one line of text"),
    float: (_finite, "a number"),
    int: (_count, f"a whole number from 1 to {LARGEST_NUMBER}"),
    bool: (lambda text: _FLAGS[text], "true or false"),
    torch.dtype: _type_among(_FLOATS),
    OperandType: _type_among(_DTYPES),
}


def as_entry(shape: Any) -> dict[str, Any]:
    """A shape as the keys and values that would give it again."""
    names = {getattr(torch, name): short_name(name) for name in _DTYPES}
    return {key: names.get(value, value) for key, value in vars(shape).items() if value is not None}


def as_flag(shape: Any) -> str:
    """A shape as the text of --shape, without its name and its defaults."""
    usual = {field.name: field.default for field in dataclasses.fields(shape)}
    return ",".join(
        f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', "")
        for key, value in as_entry(shape).items()
        if key not in _FREE_TEXT and getattr(shape, key) != usual[key]
    )
