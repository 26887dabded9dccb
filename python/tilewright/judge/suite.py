"""Suites: which cases are checked and which are timed. The built-in ones are YAML files too."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright._files import read_yaml
from tilewright._type_names import short_name, type_named
from tilewright.judge.errors import JudgeError

_BUILT_IN = Path(__file__).with_name("suites")
_DTYPES = ("float16", "bfloat16")
_MOST_BYTES = 1 << 18
_MOST_ELEMENTS = 1 << 32
_MOST_CALLS = 10_000


@dataclass(frozen=True)
class Case:
    """One problem: q, k and v all have this shape, [Z, H, N, D]."""

    shape: tuple[int, int, int, int]
    causal: bool = False
    dtype: str = "fp16"
    sm_scale: float = 0.5
    std: float = 0.5

    @property
    def tensor_bytes(self) -> int:
        """The size of each of q, k, v and the output."""
        return 2 * math.prod(self.shape)

    @property
    def flop(self) -> float:
        """The arithmetic that no exact kernel can avoid."""
        return (2 if self.causal else 4) * math.prod(self.shape) * self.shape[2]

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in zip("ZHND", self.shape, strict=True))
        return f"{sizes} {self.dtype} {'causal' if self.causal else 'non-causal'}"


@dataclass(frozen=True)
class Suite:
    """All that an entry is graded on."""

    name: str
    correctness: tuple[Case, ...]
    performance: tuple[Case, ...]
    calls: int
    time_limit: float


def load_suite(name: str, device_kind: str) -> Suite:
    """Reads a built-in suite or a YAML file. Raises JudgeError, naming what is wrong and where."""
    built_in = {path.stem: path for path in _BUILT_IN.glob("*.yaml")}
    try:
        document = read_yaml(built_in.get(name, name), most_bytes=_MOST_BYTES)
    except OSError as error:
        known = " and ".join(sorted(built_in))
        raise JudgeError(f"suite {name}: {error.strerror} (built in: {known})") from error
    except ValueError as error:  # It starts with the file's name.
        raise JudgeError(f"suite {error}") from error
    try:
        return _parse_suite(name, document, device_kind)
    except ValueError as error:
        raise JudgeError(f"suite {name}: {error}") from error


def _parse_suite(name: str, document: object, device_kind: str) -> Suite:
    lists = ("correctness", "performance", "performance_on_cpu")
    fields = _mapping(document, "the file", (*lists, "calls", "time_limit"))
    correctness, performance, on_cpu = (_parse_cases(key, fields.get(key)) for key in lists)
    if not correctness:
        raise ValueError("correctness must list at least one case")
    calls = fields.get("calls", 30)
    if type(calls) is not int or not 1 <= calls <= _MOST_CALLS:
        raise ValueError(f"calls must be an integer from 1 to {_MOST_CALLS}, without quotes")
    time_limit = _positive(fields.get("time_limit", 600), "time_limit")
    if device_kind == "cpu" and on_cpu:
        performance = on_cpu
    return Suite(name, correctness, performance, calls, time_limit)


def _parse_cases(key: str, items: object) -> tuple[Case, ...]:
    if items is None:
        return ()
    if not isinstance(items, list):
        raise ValueError(f"{key} must be a list of cases, such as - shape: [1, 2, 256, 64]")
    return tuple(_parse_case(f"{key} case {n}", item) for n, item in enumerate(items, 1))


def _parse_case(where: str, item: object) -> Case:
    fields = _mapping(item, where, ("shape", "causal", "dtype", "sm_scale", "std"))
    shape = fields.get("shape")
    if not isinstance(shape, list) or [type(n) is int and n > 0 for n in shape] != [True] * 4:
        raise ValueError(f"{where}: shape must be four positive integers, [Z, H, N, D]")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"{where}: shape {shape} has more than 2^32 elements")
    causal, dtype = fields.get("causal", False), fields.get("dtype", "fp16")
    if not isinstance(causal, bool):
        raise ValueError(f"{where}: causal must be true or false")
    try:
        dtype = short_name(type_named(str(dtype), _DTYPES))
    except ValueError:
        raise ValueError(f"{where}: dtype must be fp16 or bf16") from None
    sm_scale = _positive(fields.get("sm_scale", 0.5), f"{where}: sm_scale")
    std = _positive(fields.get("std", 0.5), f"{where}: std")
    return Case(tuple(shape), causal, dtype, sm_scale, std)


def _mapping(value: object, where: str, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a mapping, with keys among {', '.join(keys)}")
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"{where}: unknown key {unknown[0]!r}; the keys are {', '.join(keys)}")
    return value


def _positive(value: object, where: str) -> float:
    try:
        number = float(str(value)) if isinstance(value, int | float | str) else math.nan
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{where} must be a positive number, such as 0.5")
    return number
