"""Reads a YAML list of flat mappings, within limits. Values stay text.

YAML's own guesses would turn 010 into 8, and under some loaders the key N into false.
"""

import reprlib
from pathlib import Path
from typing import NamedTuple

import yaml

LARGEST_FILE = 8 << 20
MOST_ENTRIES = 10_000
DEEPEST = 8
MOST_KEYS = 40  # In an entry.


class Record(NamedTuple):
    place: str  # The file, the entry's number and its line, for messages.
    values: dict[str, str | None]  # By lower-case key. None stands for a list or a mapping.


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path}: the file may have at most {LARGEST_FILE >> 20} MiB")
    return data


def read_records(path: Path) -> list[Record]:
    """A file that holds only comments gives an empty list."""
    data = read_limited(path)
    try:
        _check_limits(data)
        root = yaml.compose(data, yaml.CBaseLoader)
    except yaml.MarkedYAMLError as error:
        marks = (error.context_mark, error.problem_mark)
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks if mark))
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{path}, line {lines}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"{path}: not UTF-8 text: {error.reason} at byte {error.position}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if root is None:
        return []
    if not isinstance(root, yaml.SequenceNode):
        raise ValueError(f"{path}: the file must be a list, with '- ' before each entry")

    records, flattener = [], _Flattener()
    for number, node in enumerate(root.value, 1):
        place = f"{path}, entry {number} (line {node.start_mark.line + 1})"
        try:
            records.append(Record(place, flattener.flatten(node)))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return records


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
            raise ValueError(f"lists and mappings may nest at most {DEEPEST} deep")
        if counts[-1] > MOST_ENTRIES or total > 2 * MOST_KEYS * MOST_ENTRIES:
            raise ValueError(f"there may be at most {MOST_ENTRIES} entries, of {MOST_KEYS} keys")


class _Flattener:
    """Resolves `<<: *anchor`, and visits each mapping once, however often it is merged."""

    def __init__(self) -> None:
        self._done: dict[yaml.Node, dict[str, str | None]] = {}

    def flatten(self, node: yaml.Node, depth: int = 0) -> dict[str, str | None]:
        if node in self._done:
            return self._done[node]
        if not isinstance(node, yaml.MappingNode):
            given = reprlib.repr(node.value) if isinstance(node, yaml.ScalarNode) else "a list"
            raise ValueError(f"found {given} where keys and values are needed, as in {{M: 1, ...}}")
        if depth > DEEPEST:
            raise ValueError(f"merges may nest at most {DEEPEST} deep")
        merged: dict[str, str | None] = {}
        own: dict[str, str | None] = {}
        for key, value in node.value:
            if (name := _text_of(key)) is None:
                raise ValueError("a key must be a word, not a list or a mapping")
            if name == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.flatten(source, depth + 1) | merged
            elif name.lower() in own:
                raise ValueError(f"the key {reprlib.repr(name)} is given twice")
            else:
                own[name.lower()] = _text_of(value)
            if len(merged | own) > MOST_KEYS:
                raise ValueError(f"an entry may have at most {MOST_KEYS} keys")
        return self._done.setdefault(node, merged | own)


def _text_of(node: yaml.Node) -> str | None:
    return str(node.value).strip() if isinstance(node, yaml.ScalarNode) else None
