"""A confined entry's scratch folder, and the copy of its own files that it runs in."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilewright.judge import rules, system
from tilewright.judge.errors import EntryError
from tilewright.judge.sandbox import Sandbox

_SOURCE = re.compile(r"\.(py|so|c|cc|cpp|cxx|cu|h|hh|hpp|cuh|inc|inl|ptx|cubin|fatbin)")
_DEFINITION = rb"(?m)^(def )?%b\b"
_IMPORT = re.compile(rb"\bfrom +[\w.]+ +import\b|\bimport [\w., ]+")
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Workspace:
    """Where a child finds its entry, and what else it has."""

    entry: Path
    environment: dict[str, str]
    sandbox: Sandbox | None

    @classmethod
    def unconfined(cls, entry: Path) -> "Workspace":
        """The entry's real folder, with all the grader's rights."""
        return cls(entry.absolute(), dict(os.environ), None)


@dataclass(frozen=True)
class Confinement:
    """What no entry may read, beyond the grader's home, current and temporary folders."""

    entries: Collection[Path] = ()
    files: Collection[Path] = ()  # The suite and the results.

    @contextlib.contextmanager
    def workspace(
        self, entry: Path, source: bytes, allowed: Collection[str], driver_files: list[Path]
    ) -> Iterator[Workspace]:
        """Lasts for one entry, so what it compiles outlives a crash but reaches no other entry."""
        folder = entry.absolute().parent.resolve()
        rivals = [other for other in self.entries if other.resolve() != entry.resolve()]
        graders = (Path.cwd(), Path.home(), Path(tempfile.gettempdir()), Path("/dev/shm"))
        private = {path.resolve() for path in (*graders, *self.files, *rivals)}
        private |= {path.absolute().parent.resolve() / path.name for path in rivals}
        own_files = _own_files(folder / entry.name, source, private, rivals)
        private |= {folder, *(path.absolute().parent.resolve() for path in rivals)}
        packages = {"tilewright", "torch", "triton"} | set(rules.ATTENTION_MODULES)
        packages -= rules.banned_modules({*allowed, "tilewright"})

        root = Path(tempfile.mkdtemp(prefix="tilewright-judge-"))
        try:
            work, home, temporary = scratch = [root / name for name in ("entry", "home", "tmp")]
            for path in scratch:
                path.mkdir()
            _copy(own_files, folder, work)
            (work / entry.name).write_bytes(source)
            readable, listable = system.readable(private, packages), system.listable(private)
            yield Workspace(
                work / entry.name,
                system.settings() | {"HOME": str(home), "TMPDIR": str(temporary)},
                Sandbox(scratch, readable, listable, driver_files),
            )
        finally:
            with contextlib.suppress(RecursionError):  # An entry can nest folders without end.
                shutil.rmtree(root, ignore_errors=True)


def _own_files(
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


def _copy(files: list[Path], origin: Path, destination: Path) -> None:
    """A link stays a link, so it opens nothing that the sandbox would not."""
    if sum(path.lstat().st_size for path in files) > _MOST_BYTES:
        raise EntryError(f"the files beside it hold more than {_MOST_BYTES >> 30} GiB")
    for path in files:
        copy = destination / path.relative_to(origin)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):  # What the grader cannot read, nor can an entry.
            shutil.copy2(path, copy, follow_symlinks=False)
