"""How every command reads the YAML that users write, and writes its results. Imports no torch."""

import errno
import os
import re
import reprlib
import secrets
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

MOST_BYTES = 8 << 20
MOST_ENTRIES = 10_000  # In a list.
MOST_KEYS = 40  # In a mapping.
DEEPEST = 8

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null")),
}
_INTEGER = re.compile(r"[+-]?\d(_?\d){0,99}")
_REAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device or an open descriptor, which cannot be replaced."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or _standard_stream(path) is not None or _is_descriptor(path)


def _is_descriptor(path: Path) -> bool:
    return path.parent.resolve().match("/proc/*/fd")


def _standard_stream(path: Path) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def require_writable(path: Path) -> None:
    """Raises the OSError that `write_atomically` would, so that a long run can fail at once."""
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        code, culprit = errno.EISDIR, path
    elif target.is_symlink():
        code, culprit = errno.ELOOP, path
    elif not target.parent.is_dir():
        code, culprit = errno.ENOENT, target.parent
    elif not os.access(target.parent, os.W_OK):
        code, culprit = errno.EACCES, target.parent
    elif target.exists() and not os.access(target, os.W_OK):
        code, culprit = errno.EACCES, path
    else:
        return
    raise OSError(code, os.strerror(code), str(culprit))


def write_atomically(path: str | os.PathLike[str], data: str | bytes) -> None:
    """Gives a file new contents, or leaves it as it was, whatever stops the write.

    The file keeps its mode and owner, and a symbolic link stays one. A stream is appended to.
    Text is written as UTF-8. Raises OSError.
    """
    path = Path(path)
    contents = data.encode(errors="surrogateescape") if isinstance(data, str) else data
    require_writable(path)
    try:
        if is_stream(path):
            _append(path, contents)
        else:
            _replace(path.resolve(), contents)
    except OSError as error:  # It names the draft, or no file at all.
        raise OSError(error.errno, error.strerror, str(path)) from None


def _append(path: Path, contents: bytes) -> None:
    # Opening /dev/stdout again would give a second offset into the file that it is redirected to.
    descriptor = _standard_stream(path)
    if descriptor is not None:
        sys.stdout.flush()
    with os.fdopen(os.dup(descriptor), "wb") if descriptor else path.open("ab") as stream:
        stream.write(contents)


def _replace(path: Path, contents: bytes) -> None:
    old = path.stat() if path.exists() else None
    draft = path.with_name(f".tilewright-{secrets.token_hex(8)}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(draft, flags, 0o600 if old else 0o666), "wb") as file:
            if old:
                with suppress(PermissionError):  # Only root may give a file away.
                    os.chown(draft, -1, old.st_gid)
                    os.chown(draft, old.st_uid, -1)
                draft.chmod(stat.S_IMODE(old.st_mode))
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class YamlMapping(dict[str, Any]):
    """Its keys are text, in lower case."""

    line = 0  # Where it starts, for messages.


def read_limited(path: Path, most_bytes: int = MOST_BYTES) -> bytes:
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        limit = f"{most_bytes >> 20} MiB" if most_bytes >> 20 else f"{most_bytes >> 10} KiB"
        raise ValueError(f"{path}: the file may have at most {limit}")
    return data


def read_yaml(
    path: str | os.PathLike[str], *, as_text: bool = False, most_bytes: int = MOST_BYTES
) -> Any:
    """A file's lists, mappings and scalars, or None if it holds only comments.

    Unquoted scalars are read as people mean them: 024 is 24, 1e-2 is a number, and N is text.
    With `as_text` they all stay text, for files in which 007 may be a name. `<<` merges mappings.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is not YAML, repeats a key or is beyond the limits. The message starts with
            the path, and gives the line.
    """
    return parse_yaml(read_limited(Path(path), most_bytes), str(path), as_text=as_text)


def parse_yaml(data: bytes, source: str, *, as_text: bool = False) -> Any:
    """As `read_yaml`, for bytes that messages are to call `source`."""
    try:
        _check_limits(data)
        root = yaml.compose(data, yaml.CBaseLoader)
        return None if root is None else _Builder(as_text).build(root)
    except yaml.MarkedYAMLError as error:
        marks = (error.context_mark, error.problem_mark)
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks if mark))
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{source}, line {lines}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason} at byte {error.position}"
        raise ValueError(f"{source}: not UTF-8 text: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{source}, {error}") from None


def _error_at(place: yaml.Node | yaml.Event, message: str) -> ValueError:
    assert place.start_mark
    return ValueError(f"line {place.start_mark.line + 1}: {message}")


def _check_limits(data: bytes) -> None:
    """On the parser's events, before anything is built of them."""
    counts = [0]  # Of the items so far in each collection that is open.
    for total, event in enumerate(yaml.parse(data, yaml.CBaseLoader)):
        if isinstance(event, yaml.NodeEvent):
            counts[-1] += 1
        if isinstance(event, yaml.CollectionStartEvent):
            counts.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            counts.pop()
        if len(counts) > DEEPEST + 1:
            raise _error_at(event, f"lists and mappings may nest at most {DEEPEST} deep")
        if counts[-1] > MOST_ENTRIES or total > 2 * MOST_KEYS * MOST_ENTRIES:
            limit = f"at most {MOST_ENTRIES} entries, of {MOST_KEYS} keys"
            raise _error_at(event, f"there may be {limit}")


class _Builder:
    """Turns nodes into values. It visits each node once, however many aliases it has."""

    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text
        self._built: dict[yaml.Node, object] = {}

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        if isinstance(node, yaml.ScalarNode):
            text = node.value.strip()
            return text if self._as_text or node.style else _typed(text)
        if node not in self._built:
            if depth > DEEPEST:
                raise _error_at(node, f"aliases and merges may nest at most {DEEPEST} deep")
            if isinstance(node, yaml.SequenceNode):
                self._built[node] = [self.build(item, depth + 1) for item in node.value]
            else:
                self._built[node] = self._mapping(node, depth)
        return self._built[node]

    def _mapping(self, node: yaml.Node, depth: int) -> YamlMapping:
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error_at(key, "a key must be a word, not a list or a mapping")
            if (name := key.value.strip().lower()) in own:
                raise _error_at(key, f"the key {reprlib.repr(key.value)} is given twice")
            own[name] = self.build(value, depth + 1)
        merged = own.pop("<<", [])
        mapping = YamlMapping()
        mapping.line = node.start_mark.line + 1
        for source in [*reversed(merged), own] if isinstance(merged, list) else [merged, own]:
            if not isinstance(source, dict):
                raise _error_at(node, "<< must merge a mapping, or a list of them")
            mapping.update(source)
            if len(mapping) > MOST_KEYS:
                raise _error_at(node, f"an entry may have at most {MOST_KEYS} keys")
        return mapping


def _typed(text: str) -> object:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else _WORDS.get(text.lower(), text)
