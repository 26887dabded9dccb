"""Which of the files beside an entry are its own, and so go with it into the sandbox."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from tilewright.judge.errors import EntryError

_SOURCE = re.compile(r"\.(py|so|c|cc|cpp|cxx|cu|h|hh|hpp|cuh|inc|inl|ptx|cubin|fatbin)")
_DEFINITION = rb"(?m)^(def )?%b\b"
_IMPORT = re.compile(rb"\bfrom +[\w.]+ +import\b|\bimport [\w., ]+")
_MOST_BYTES = 1 << 30


def find(
    entry: Path, source: bytes, private: Collection[Path], rivals: Collection[Path]
) -> list[Path]:
    """All the files of a folder that is the entry's alone, or its part of a shared one."""
    folder = entry.parent
    # A script may grade a class's folder one file at a time, and so name no rivals.
    strangers = [path for path in _not_imported(entry, source) if _looks_like_an_entry(path)]
    if strangers or any(path.is_relative_to(folder) for path in private):
        taken = {path.stem for path in (*rivals, *strangers)} - {entry.stem}
        files = _named_sources(folder, source, private, taken)
    else:
        files = _files_in(folder)
    return [path for path in files if path != entry]


def copy(files: list[Path], origin: Path, destination: Path) -> None:
    """A link stays a link, so it opens nothing that the sandbox would not."""
    if sum(path.lstat().st_size for path in files) > _MOST_BYTES:
        raise EntryError(f"the files beside it hold more than {_MOST_BYTES >> 30} GiB")
    for path in files:
        target = destination / path.relative_to(origin)
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):  # What the grader cannot read, nor can an entry.
            shutil.copy2(path, target, follow_symlinks=False)


def _looks_like_an_entry(path: Path) -> bool:
    text = _source_in(path)
    return all(re.search(_DEFINITION % name, text) for name in (b"attention", b"get_tiling"))


def _not_imported(entry: Path, source: bytes) -> set[Path]:
    """The modules beside an entry that no chain of imports leads to."""
    modules, texts = set(entry.parent.glob("*.py")) - {entry}, [source]
    while texts:
        imports = b" ".join(_IMPORT.findall(texts.pop()))
        found = {path for path in modules if _mentions(imports, path.stem)}
        modules -= found
        texts += map(_source_in, found)
    return modules


def _source_in(path: Path) -> bytes:
    is_text = path.suffix != ".so" and path.is_file() and not path.is_symlink()
    return path.read_bytes() if is_text and os.access(path, os.R_OK) else b""


def _files_in(folder: Path) -> Iterator[Path]:
    """Files and links at any depth, less hidden folders, caches and virtual environments."""
    for child in folder.glob("*"):
        if child.is_symlink() or child.is_file():
            yield child
        elif not child.name.startswith((".", "__pycache__")) and not any(child.glob("pyvenv.cfg")):
            yield from _files_in(child)


def _named_sources(
    folder: Path, source: bytes, private: Collection[Path], taken: Collection[str]
) -> Iterator[Path]:
    """An entry's part of a shared folder: the source code that it names, and that names in turn.

    Whatever has a `taken` name, such as a.cu beside a.py, is another entry's.
    """
    unnamed = {
        child: child.name.partition(".")[0]
        for child in folder.glob("[!.]*")
        if not any(path.is_relative_to(child) for path in private)
        and child.name.partition(".")[0] not in taken
    }
    texts = [source]
    while texts:
        text = texts.pop()
        for child in [child for child, name in unnamed.items() if _mentions(text, name)]:
            del unnamed[child]
            is_folder = child.is_dir() and not child.is_symlink()
            for path in _files_in(child) if is_folder else [child]:
                if _SOURCE.fullmatch(path.suffix) and path.is_file():
                    yield path
                    texts.append(_source_in(path))


def _mentions(text: bytes, name: str) -> bool:
    return re.search(rb"(?<!\w)%b(?!\w)" % re.escape(os.fsencode(name)), text) is not None
