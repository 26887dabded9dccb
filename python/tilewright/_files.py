"""How every command reads the YAML that users write, and writes its results. Imports no torch."""

import errno
import os
import re
import reprlib
import secrets
import stat
import sys
from contextlib import suppress
from itertools import count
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
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")|(?<!\S)(#.*)""")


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


class RunningResults:
    """A file that a run fills as it goes. What it held before stays until the run has finished.

    Until then the new results go beside it, to NAME.partial.EXT. A stream gets them once.
    """

    def __init__(self, path: Path) -> None:
        require_writable(path)
        self._destination = self.path = path  # `path` is where the latest results are.
        self._is_stream = is_stream(path)
        self._latest: str | None = None
        if not self._is_stream and path.exists() and path.stat().st_size:
            marks = (".partial" + f"-{number}" * (number > 1) for number in count(1))
            names = (path.with_name(f"{path.stem}{mark}{path.suffix}") for mark in marks)
            self.path = next(name for name in names if not os.path.lexists(name))

    def save(self, text: str) -> None:
        self._latest = text
        if not self._is_stream:
            with suppress(OSError):  # The run is worth finishing, and `close` tries again.
                write_atomically(self.path, text)

    def close(self, finished: bool) -> None:
        if self._latest is None:
            return
        write_atomically(self._destination if finished else self.path, self._latest)
        if self.path == self._destination:
            return
        if finished:
            self.path.unlink(missing_ok=True)
            self.path = self._destination
        else:
            kept = f"{self._destination} keeps its earlier results"
            print(f"note: {kept}, and this run's are in {self.path}", file=sys.stderr)


class YamlList(list[Any]):
    lines: list[int]  # Where each item starts.


class YamlMapping(dict[str, Any]):
    """Its keys are text, in lower case."""

    anchors: frozenset[str] = frozenset()  # Keys of the outermost one that other keys refer to.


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
        return None if root is None else _Builder(as_text).document(root)
    except yaml.MarkedYAMLError as error:
        marks = (error.context_mark, error.problem_mark)
        numbers = sorted({mark.line + 1 for mark in marks if mark})
        lines = " to ".join(map(str, numbers))
        cause = ", ".join(filter(None, (error.context, error.problem)))
        for number, text in enumerate(_lines(data), 1):
            # A quotation shows a tab or a no-break space, which may be at fault a line earlier.
            if number in numbers or (number + 1 in numbers and "\xa0" in text):
                cause += f"; see {text[:60]!r}"
        raise ValueError(f"{source}, line {lines}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason} at byte {error.position}"
        raise ValueError(f"{source}: not UTF-8 text: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{source}, {error}") from None


def _lines(data: bytes) -> list[str]:
    """Decoded as the parser decodes them."""
    try:
        return str(yaml.reader.Reader(data).buffer).strip("\ufeff\0").splitlines()
    except yaml.reader.ReaderError:  # The parser has met another mistake first.
        return []


def _line_number(place: yaml.Node | yaml.Event) -> int:
    assert place.start_mark
    return int(place.start_mark.line) + 1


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
            raise ValueError(
                f"line {_line_number(event)}: the file may nest at most {DEEPEST} deep"
            )
        if counts[-1] > MOST_ENTRIES or total > 2 * MOST_KEYS * MOST_ENTRIES:
            limit = f"at most {MOST_ENTRIES} entries, of {MOST_KEYS} keys"
            raise ValueError(f"line {_line_number(event)}: there may be {limit}")


class _Builder:
    """Turns nodes into values. It builds each node once, however many aliases it has."""

    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text
        self._built: dict[yaml.Node, tuple[object, str]] = {}  # With the section that defines it.
        self._entry = 0  # In the outermost list.
        self._section = ""  # The key in the outermost mapping.
        self._referred_to: set[str] = set()

    def document(self, root: yaml.Node) -> Any:
        value = self._build(root, 0)
        if isinstance(value, YamlMapping):
            value.anchors = frozenset(self._referred_to)
        return value

    def _error(self, node: yaml.Node, message: str) -> ValueError:
        place = f"line {_line_number(node)}"
        place = f"entry {self._entry} ({place})" if self._entry else place
        return ValueError(f"{place}: {message}")

    def _build(self, node: yaml.Node, depth: int) -> Any:
        if node in self._built:
            value, section = self._built[node]
            self._referred_to |= {section} - {self._section}
            return value
        if depth > DEEPEST:
            raise self._error(node, f"aliases and merges may nest at most {DEEPEST} deep")
        if isinstance(node, yaml.ScalarNode):
            text = node.value.strip()
            value = text if self._as_text or node.style else _typed(text)
        else:
            is_list = isinstance(node, yaml.SequenceNode)
            value = self._list(node, depth) if is_list else self._mapping(node, depth)
        self._built[node] = value, self._section
        return value

    def _list(self, node: yaml.Node, depth: int) -> YamlList:
        items = YamlList()
        items.lines = [_line_number(item) for item in node.value]
        for item in node.value:
            self._entry += depth == 0
            items.append(self._build(item, depth + 1))
        return items

    def _mapping(self, node: yaml.Node, depth: int) -> YamlMapping:
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a word, not a list or a mapping")
            if (name := key.value.strip().lower()) in own:
                raise self._error(key, f"the key {reprlib.repr(key.value)} is given twice")
            if depth == 0:
                self._section = name
            own[name] = self._build(value, depth + 1)
        merged, mapping = own.pop("<<", []), YamlMapping()
        for source in [*reversed(merged), own] if isinstance(merged, list) else [merged, own]:
            if not isinstance(source, dict):
                raise self._error(node, "<< must merge a mapping, or a list of them")
            mapping.update(source)
            if len(mapping) > MOST_KEYS:
                raise self._error(node, f"an entry may have at most {MOST_KEYS} keys")
        return mapping


def _typed(text: str) -> object:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else _WORDS.get(text.lower(), text)


def yaml_comments(data: bytes) -> dict[int, str]:
    """The comments in a valid YAML file, each with its #, by line."""
    return {
        number: comment.rstrip()
        for number, line in enumerate(_lines(data), 1)
        for comment in _QUOTED_OR_COMMENT.findall(line)
        if comment
    }
