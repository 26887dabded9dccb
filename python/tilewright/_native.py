"""Opens the compiled library, and gives it the winners in a tuning file."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401 (first, so that the library shares torch's OpenMP runtime)

import tilewright
from tilewright._tuning import VARIABLE
from tilewright._tuning.entries import Entry, Remarks, TypeFlags, read_entries

_MOST_REASONS = 3


def _find_prefix() -> Path:
    # An editable install keeps the sources and the built files in two folders of one package.
    for folder in map(Path, tilewright.__path__):
        if (folder / "lib" / "libtilewright_python.so").exists():
            return folder
    raise ImportError(
        f"tilewright at {tilewright.__path__[0]} has not been built: install it with pip"
    )


def _load(path: Path) -> ModuleType:
    name = "tilewright.library"
    loader = ExtensionFileLoader(name, str(path))
    return module_from_spec(ModuleSpec(name, loader, origin=str(path)))


PREFIX = _find_prefix()
library = _load(PREFIX / "lib" / "libtilewright_python.so")


def install_tuning(entries: Sequence[Entry]) -> list[str]:
    """Replaces all tuning with these winners. Gives the reason for each that is passed over."""
    return [reason for _, reason in library.tuning()["install"](tuple(entries))]


def load_tuning(path: str | os.PathLike[str] | None) -> int:
    """From now on, plain calls in this process run the winners in a file from `tilewright tune`.

    It replaces any earlier tuning, and None removes it all. A call that names a `backend`, or asks
    for `batch_invariant`, is not affected. Entries for another device, and those that no longer
    fit, are passed over with one warning. A file that cannot be read changes nothing.

    Returns:
        The number of entries in use.
    """
    if path is None:
        install_tuning(())
        return 0
    entries = read_entries(Path(path), TypeFlags(), Remarks())
    tuned = [entry for entry in entries if entry.winner]
    reasons = Counter(install_tuning(tuned))
    if untuned := len(entries) - len(tuned):
        reasons["it holds no winner in this version's format"] = untuned
    if reasons:
        listed = [f"{reason} ({count})" for reason, count in reasons.most_common(_MOST_REASONS)]
        more = "; and others" * (len(reasons) > _MOST_REASONS)
        counts = f"{reasons.total()} of {len(entries)} entries"
        warnings.warn(f"{path}: passed over {counts}: {'; '.join(listed)}{more}", stacklevel=2)
    elif not entries:
        warnings.warn(f"{path}: the file has no entries", stacklevel=2)
    return len(entries) - reasons.total()


def _load_from_environment() -> None:
    """Results are right without tuning, so a bad file does not keep the library from loading."""
    if path := os.environ.get(VARIABLE):
        try:
            load_tuning(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"{VARIABLE} is not used: {error}", stacklevel=2)


_load_from_environment()
