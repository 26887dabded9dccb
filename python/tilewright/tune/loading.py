"""Makes plain calls use the winners in a results file."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright._tuning.entries import Entry

VARIABLE = "TILEWRIGHT_TUNING"
_MOST_REASONS = 3


def install(entries: Sequence["Entry"]) -> list[str]:
    """Replaces all tuning with these winners. Gives the reason for each that is passed over."""
    from tilewright._native import library  # It imports this module.

    return [reason for _, reason in library.tuning()["install"](tuple(entries))]


def load_tuning(path: str | os.PathLike[str] | None) -> int:
    """From now on, plain calls in this process run the winners in a file from `tilewright tune`.

    It replaces any earlier tuning, and None removes it all. A call that names a `backend`, or asks
    for `batch_invariant`, is not affected. Entries for another device, and those that no longer
    fit, are passed over with one warning. A file that cannot be read changes nothing.

    Returns:
        The number of entries in use.
    """
    from tilewright._tuning.entries import Remarks, TypeFlags, read_entries

    if path is None:
        install(())
        return 0
    entries = read_entries(Path(path), TypeFlags(), Remarks())
    tuned = [entry for entry in entries if entry.winner]
    reasons = Counter(install(tuned))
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


def load_from_environment() -> None:
    """Results are right without tuning, so a bad file does not keep the library from loading."""
    if path := os.environ.get(VARIABLE):
        try:
            load_tuning(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"{VARIABLE} is not used: {error}", stacklevel=2)
