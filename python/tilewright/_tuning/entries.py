"""An entry of a size file or a results file: how it is read, and the line that it is written as."""

import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, TypeVar

from tilewright._files import YamlList, read_yaml
from tilewright._tuning.sizes import Attention, Gemm, Size, group_sizes_for, usual_output
from tilewright._type_names import AMD_TYPES, FLOAT8, short_name, type_named, weights_named

FORMAT_VERSION = 1
TILING_KEYS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "SPLIT_K",
    "num_stages",
)
_AMD_KEYS = {
    *map(str.lower, TILING_KEYS),
    *("num_warps", "waves_per_eu", "matrix_instr_nonkdim", "kpack", "instruction_sched_variant"),
}
_LONGEST_TEXT = 200
_NOT_IN_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")

T = TypeVar("T")


class Tiling(NamedTuple):
    """In the order of TILING_KEYS."""

    rows: int
    columns: int
    depth: int
    band: int
    splits: int
    stages: int


@dataclass(frozen=True, kw_only=True)
class Winner:
    device: str
    operator: str
    tiling: Tiling
    flags: str = ""  # Those that shaped the search.
    microseconds: float = 0  # A time of 0 is one that was not taken.
    default_microseconds: float = 0
    peer_microseconds: float = 0

    def __post_init__(self) -> None:
        """Keeps only what a file does, so that a line is the same each time it is written."""
        for name in ("microseconds", "default_microseconds", "peer_microseconds"):
            object.__setattr__(self, name, round(float(getattr(self, name)), 3))


@dataclass(frozen=True)
class Entry:
    size: Size
    name: str = ""
    winner: Winner | None = None
    is_ours: bool = False  # Whether it carried our format version.
    line: int = field(default=0, compare=False)  # Where it starts in its file.
    unknown: dict[str, object] = field(default_factory=dict, compare=False)  # Keys and values.


@dataclass(frozen=True)
class TypeFlags:
    """The types of entries that name none. None stands for a flag that was not given."""

    a: str | None = None
    b: str | None = None
    out: str | None = None
    block_scales: bool = False
    group_size: int = 0

    def resolved(self) -> tuple[str, str, str]:
        return self.a or "float16", self.b or "float16", self.out or "float16"


@dataclass
class Remarks:
    """What deserves one note, however many entries it holds for."""

    amd_types: bool = False
    foreign_configurations: bool = False
    types_overrode_flags: bool = False
    ignored_keys: dict[str, None] = field(default_factory=dict)

    def type_named(self, word: str) -> str:
        self.amd_types |= word.lower() in AMD_TYPES
        return type_named(word)

    def weights_named(self, word: str) -> str:
        self.amd_types |= word.lower() in AMD_TYPES
        return weights_named(word)

    def notes(self) -> list[str]:
        keys = ", ".join(map(reprlib.repr, list(self.ignored_keys)[:8]))
        notes = {
            "AMD's 8-bit formats are mapped to ours: fp8 and float8e4b8 to e4m3, bf8 and"
            " float8e5b16 to e5m2": self.amd_types,
            f"stored configurations without format_version {FORMAT_VERSION}, such as AMD's, are"
            " ignored": self.foreign_configurations,
            "entries that name their types keep them, whatever the -dtype flags say": (
                self.types_overrode_flags
            ),
            f"unknown keys are ignored: {keys}": bool(keys),
        }
        return [note for note, applies in notes.items() if applies]


def whole_number(text: str, least: int = 1) -> int:
    # Spreadsheets write 64.0 for 64, but 1.000 may be a thousand.
    if not re.fullmatch(r"[+-]?\d[\d_]{0,17}(?<!_)(\.0)?", text) or "__" in text:
        raise ValueError(f"must be a whole number of at least {least}, in at most 18 digits")
    if (number := int(text.removesuffix(".0"))) < least:
        raise ValueError(f"must be at least {least}")
    return number


def _count(text: str) -> int:
    return whole_number(text, least=0)


def _count_or_all(text: str) -> int:
    return whole_number(text, least=-1)


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("must be true or false")
    return text.lower() in ("true", "yes", "1")


def _is_column_major(text: str) -> bool:
    if text.lower() not in ("t", "true", "n", "false"):
        raise ValueError("must be T (or true) for row-major, or N (or false) for column-major")
    return text.lower() in ("n", "false")


def _line(text: str) -> str:
    if len(text) > _LONGEST_TEXT or _NOT_IN_A_LINE.search(text):
        raise ValueError(f"must be one line of at most {_LONGEST_TEXT} characters")
    return text


def _time(text: str) -> float:
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value
    except ValueError:
        pass
    raise ValueError("must be a number of microseconds")


class _Keys:
    """Hands out an entry's values, and remembers which were never asked for."""

    def __init__(self, values: dict[str, object]) -> None:
        self._all = values
        self.rest = dict(values)
        self.absent: list[str] = []  # Those that were asked for in vain.

    def take(self, key: str, read: Callable[[str], T], default: T | None = None) -> T:
        self.absent += [key.lower()] * (key.lower() not in self.rest)
        text = self.rest.pop(key.lower(), "")
        if not isinstance(text, str):
            raise ValueError(f"{key} is a list or a mapping, but must be one value")
        if text in ("", "~", "null"):
            if default is None:
                found = reprlib.repr(", ".join(self._all)) if ":" in "".join(self._all) else ""
                hint = f"; a colon needs a space after it in {found}" * bool(found)
                raise ValueError(f"the key {key} is missing, or has no value{hint}")
            return default
        try:
            return read(text)
        except ValueError as error:
            raise ValueError(f"{key} is {reprlib.repr(text)}, but {error}") from None


def _read_gemm(keys: _Keys, flags: TypeFlags, remarks: Remarks) -> Gemm:
    m, n, k = (keys.take(key, whole_number) for key in "MNK")
    common = keys.take("dtype", remarks.type_named, "")
    usual = (common, common, usual_output(common)) if common else flags.resolved()
    a = keys.take("dtype_a", remarks.type_named, usual[0])
    b = keys.take("dtype_b", remarks.weights_named, usual[1])
    out = keys.take("dtype_c", remarks.type_named, usual[2])
    pairs = zip((flags.a, flags.b, flags.out), (a, b, out), strict=True)
    remarks.types_overrode_flags |= any(flag not in (None, dtype) for flag, dtype in pairs)
    block_scales = keys.take("block_scales", _flag, flags.block_scales and a in FLOAT8)
    group_size = 0
    if group_sizes_for(b, block_scales):
        group_size = keys.take("group_size", _count_or_all, flags.group_size)
    return Gemm(
        m=m,
        n=n,
        k=k,
        groups=keys.take("groups", _count, 0),
        a_column_major=keys.take("rowMajorA", _is_column_major),
        b_column_major=keys.take("rowMajorB", _is_column_major),
        a=a,
        b=b,
        out=out,
        block_scales=block_scales,
        group_size=group_size,
    )


def _read_attention(keys: _Keys, flags: TypeFlags, remarks: Remarks) -> Attention:
    heads, q_len, dim = (keys.take(key, whole_number) for key in ("heads", "q_len", "dim"))
    page_size = keys.take("page_size", _count, 0)
    return Attention(
        batch=keys.take("batch", whole_number, 1),
        heads=heads,
        kv_heads=keys.take("kv_heads", whole_number, heads),
        q_len=q_len,
        kv_len=keys.take("kv_len", whole_number, q_len),
        dim=dim,
        value_dim=keys.take("value_dim", whole_number, dim),
        page_size=page_size,
        window=keys.take("window", _count_or_all, -1),
        causal=keys.take("causal", _flag, page_size > 0),  # As in the calls.
        dtype=keys.take("dtype", remarks.type_named, flags.out or "float16"),
    )


def _tile_number(text: str) -> int:
    if (number := _count(text)) >= 1 << 31:
        raise ValueError("must be below 2^31")
    return number


def _read_winner(keys: _Keys) -> Winner:
    return Winner(
        device=keys.take("device", _line),
        operator=keys.take("operator", _line),
        tiling=Tiling(*(keys.take(key, _tile_number) for key in TILING_KEYS)),
        flags=keys.take("flags", _line, ""),
        microseconds=keys.take("us", _time, 0.0),
        default_microseconds=keys.take("default_us", _time, 0.0),
        peer_microseconds=keys.take("peer_us", _time, 0.0),
    )


def _read_entry(values: object, line: int, flags: TypeFlags, remarks: Remarks) -> Entry:
    if not isinstance(values, dict):
        given = reprlib.repr(values) if isinstance(values, str) else "a list"
        raise ValueError(f"found {given} where keys and values are needed, as in {{M: 1, ...}}")
    keys = _Keys(values)
    if digits := [key for key in keys.rest if key[:1].isdigit()]:
        raise ValueError(f"{reprlib.repr(digits[0])} is not a key: write numbers with no commas")
    is_attention = "m" not in keys.rest and not keys.rest.keys().isdisjoint(("heads", "q_len"))
    size = (_read_attention if is_attention else _read_gemm)(keys, flags, remarks)
    name = keys.take("name", _line, "")
    version = keys.rest.pop("format_version", "")
    is_ours = version in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0")
    winner = _read_winner(keys) if is_ours and "operator" in keys.rest else None
    if not keys.rest.keys().isdisjoint({*_AMD_KEYS, "operator"}):
        remarks.foreign_configurations = True
    stored = {*_AMD_KEYS, "device", "operator", "flags", "us", "default_us", "peer_us"}
    unknown = {key: value for key, value in keys.rest.items() if key not in stored}
    for key in () if winner else unknown:  # To ignore a misspelt key is to tune another size.
        if meant := get_close_matches(key, keys.absent, n=1, cutoff=0.8):
            raise ValueError(f"unknown key {reprlib.repr(key)}: is {meant[0]} meant?")
    remarks.ignored_keys |= dict.fromkeys(unknown)
    return Entry(size, name, winner, is_ours, line, unknown)


def read_entries(path: Path, flags: TypeFlags, remarks: Remarks) -> list[Entry]:
    """Raises ValueError with the file, the entry and the key that is at fault."""
    if (document := read_yaml(path, as_text=True)) is None:
        return []
    if not isinstance(document, YamlList):
        raise ValueError(f"{path}: the file must be a list, with '- ' before each entry")
    entries = []
    for number, (values, line) in enumerate(zip(document, document.lines, strict=True), 1):
        try:
            entries.append(_read_entry(values, line, flags, remarks))
        except ValueError as error:
            raise ValueError(f"{path}, entry {number} (line {line}): {error}") from None
    return entries


def _keys_of(size: Size) -> dict[str, object]:
    if isinstance(size, Attention):
        return vars(size) | {"dtype": short_name(size.dtype)}
    return {
        "M": size.m,
        "N": size.n,
        "K": size.k,
        "rowMajorA": size.layouts[0],
        "rowMajorB": size.layouts[1],
        **({"groups": size.groups} if size.groups else {}),
        "dtype_a": short_name(size.a),
        "dtype_b": short_name(size.b),
        "dtype_c": short_name(size.out),
        **({"block_scales": True} if size.block_scales else {}),
        **({"group_size": size.group_size} if size.group_size else {}),
    }


def _as_yaml(value: object) -> str:
    """In tune_gemm's style, where every string has single quotes."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return f"{value:.3f}" if isinstance(value, float) else str(value).lower()


def teraflops(size: Size, microseconds: float) -> str:
    """With two decimals, or more where a small size would show as 0.00."""
    rate = size.flops / microseconds / 1e6
    return f"{rate:.{max(2, 2 - math.floor(math.log10(rate)))}f}"


def line_of(entry: Entry) -> str:
    keys, comment = _keys_of(entry.size), ""
    optional: dict[str, object] = {"name": entry.name}
    if winner := entry.winner:
        keys |= dict(zip(TILING_KEYS, winner.tiling, strict=True))
        keys |= {"operator": winner.operator, "device": winner.device}
        optional |= {
            "flags": winner.flags,
            "us": winner.microseconds,
            "default_us": winner.default_microseconds,
            "peer_us": winner.peer_microseconds,
        }
        if time := winner.microseconds:
            comment = f" # TFLOPS: {teraflops(entry.size, time)} time(us): {time:.2f}"
    keys |= {key: value for key, value in optional.items() if value}
    keys["format_version"] = FORMAT_VERSION
    pairs = ", ".join(f"'{key}': {_as_yaml(value)}" for key, value in keys.items())
    return f"- {{{pairs}}}{comment}\n"
