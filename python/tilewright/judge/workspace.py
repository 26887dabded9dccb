"""A confined entry's scratch folder, and the copy of its own files that it runs in."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilewright.judge import own_files, rules, system
from tilewright.judge.sandbox import Sandbox


@dataclass(frozen=True)
class Workspace:
    """Where a child finds its entry, and what else it has."""

    entry: Path
    environment: dict[str, str]
    sandbox: Sandbox | None

    @classmethod
    def unconfined(cls, entry: Path) -> "Workspace":
        """The entry's real folder, with all the grader's rights."""
        return cls(entry.absolute(), os.environ | _python_path(system.import_path(())), None)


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
        files = own_files.find(folder / entry.name, source, private, rivals)
        private |= {folder, *(path.absolute().parent.resolve() for path in rivals)}
        lifted = [name for name, library in rules.ATTENTION_MODULES.items() if library in allowed]
        packages = ["tilewright", "torch", "triton", *lifted]

        root = Path(tempfile.mkdtemp(prefix="tilewright-judge-"))
        try:
            work, home, temporary = scratch = [root / name for name in ("entry", "home", "tmp")]
            for path in scratch:
                path.mkdir()
            own_files.copy(files, folder, work)
            (work / entry.name).write_bytes(source)
            imports = system.import_path(private)  # Python must list these, if not read them all.
            folders = {"HOME": str(home), "TMPDIR": str(temporary)}
            yield Workspace(
                work / entry.name,
                system.settings() | folders | _python_path(imports),
                Sandbox(scratch, system.readable(private, packages), imports, driver_files),
            )
        finally:
            with contextlib.suppress(RecursionError):  # An entry can nest folders without end.
                shutil.rmtree(root, ignore_errors=True)


def _python_path(paths: list[Path]) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}
