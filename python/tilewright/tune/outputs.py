"""The files that the command writes. Each is whole at every moment, whatever stops the process."""

import csv
import io
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tilewright import __version__
from tilewright.tune.document import MOST_ENTRIES, read_limited
from tilewright.tune.entries import (
    TILING_KEYS,
    Entry,
    Remarks,
    TypeFlags,
    Winner,
    line_of,
    read_entries,
    teraflops,
)
from tilewright.tune.sizes import Gemm, Size
from tilewright.tune.tasks import Measurement, Outcome


def default_results_path() -> Path:
    """Named after the git checkout that the command runs in, or else after this release."""
    try:
        command = ["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"]
        answer = subprocess.run(command, capture_output=True, check=True)
        commit, branch = os.fsdecode(answer.stdout).split()
    except (OSError, ValueError, subprocess.CalledProcessError):
        commit, branch = __version__, "tilewright"
    branch = re.sub(r"[^\w.-]", "-", branch, flags=re.ASCII)[:64]
    return Path(f"tuning_results_{branch}@{commit[:8]}_{datetime.now():%Y-%m-%d-%H%M%S}.yaml")


def _require_writable(path: Path) -> None:
    folder = path.resolve().parent
    if (path.exists() and not path.is_file()) or not folder.is_dir():
        raise ValueError(f"--o must name a plain file in a folder that exists, not {path}")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"--o is {path}, but {folder} cannot be written to")


def _write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".{path.name[:200]}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


class ResultsFile:
    """The input's entries, with their winners so far. What else the file held comes after them."""

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        _require_writable(path)
        self.path = path
        self._entries = entries
        refusal = f"--o would overwrite {path}, which is not a results file of this version"
        try:
            self._known = self._contents()
            self._earlier = read_entries(path, TypeFlags(), Remarks()) if path.exists() else []
        except ValueError as error:
            raise ValueError(f"{refusal}: {error}") from None
        only_comments = self._known.strip() and not self._earlier
        if only_comments or not all(entry.is_ours for entry in self._earlier):
            raise ValueError(refusal)
        self._lines: list[str] = []
        self._places: dict[Size, list[int]] = {}

    def resume(self, devices: set[str]) -> dict[Size, Winner]:
        """Lays the file out, and gives the winners that it holds for these devices."""
        sizes = {entry.size for entry in self._entries}
        held = {
            entry.size: entry.winner
            for entry in self._earlier
            if entry.size in sizes and entry.winner and entry.winner.device in devices
        }

        def has_a_line(entry: Entry) -> bool:
            if entry.winner is None:
                return entry.size in sizes
            return entry.size in held and entry.winner.device == held[entry.size].device

        others = [entry for entry in self._earlier if not has_a_line(entry)]
        if len(self._entries) + len(others) > MOST_ENTRIES:
            raise ValueError(f"{self.path} would have over {MOST_ENTRIES} entries: use another --o")
        self._lines = [line_of(replace(e, winner=held.get(e.size))) for e in self._entries]
        self._lines += map(line_of, others)
        for index, entry in enumerate(self._entries):
            self._places.setdefault(entry.size, []).append(index)
        return held

    def add(self, size: Size, winner: Winner) -> None:
        for index in self._places[size]:
            self._lines[index] = line_of(replace(self._entries[index], winner=winner))
        self.save()

    def save(self) -> None:
        if self._contents() not in (self._known, b""):
            raise ValueError(
                f"{self.path} has been changed by another program, and is left as it is; give each"
                " run its own --o, or run one after the other"
            )
        text = "".join(self._lines)
        _write_atomically(self.path, text)
        self._known = text.encode()

    def _contents(self) -> bytes:
        return read_limited(self.path) if self.path.exists() else b""


def _trans_m_n_k(size: Size) -> tuple[str, int, int, int]:
    if isinstance(size, Gemm):
        return size.layouts, size.m, size.n, size.k
    return size.operation, size.q_len, size.kv_len, size.dim


class BenchmarkTable:
    """tune_gemm's CSV, with a row for each entry that has been timed, in the input's order."""

    _HEADER = ("trans", "M", "N", "K", "TFLOPS", "us")

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        _require_writable(path)
        if path.exists():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if file.readline(100).strip() not in ("", ",".join(self._HEADER)):
                    raise ValueError(f"--o would overwrite {path}, which is not a table of times")
        self.path = path
        self._order = [(entry.size, entry.winner) for entry in entries]
        self._rows: dict[tuple[Size, Winner | None], tuple[object, ...]] = {}

    def add(self, size: Size, stored: Winner | None, microseconds: float) -> None:
        row = (*_trans_m_n_k(size), teraflops(size, microseconds), f"{microseconds:.2f}")
        self._rows[size, stored] = row
        rows = [self._rows[key] for key in self._order if key in self._rows]
        _write_atomically(self.path, _as_csv([self._HEADER, *rows]))


class CandidateTable:
    """What `--keep` keeps: a row for each operator of each size. Later runs add theirs."""

    _HEADER = (
        *("size", "trans", "M", "N", "K", "operator", *TILING_KEYS),
        *("status", "estimate_us", "us", "default_us", "rounds", "launches"),
    )

    def __init__(self, results: Path) -> None:
        self.path = results.with_name(f"{results.stem}.candidates.csv")
        _require_writable(self.path)

    def add(self, outcome: Outcome) -> None:
        size = outcome.task.size
        rows = [
            (
                *(size, *_trans_m_n_k(size), each.operator, *each.tiling, status_of(each, outcome)),
                f"{each.estimate:.3f}",
                *(f"{t:.3f}" if t else "" for t in (each.microseconds, each.default_microseconds)),
                *(each.rounds, each.launches),
            )
            for each in outcome.measurements
        ]
        with self.path.open("ab", buffering=0) as file:  # One write, so no row is ever cut short.
            file.write(_as_csv(rows if file.tell() else [self._HEADER, *rows]).encode())


def status_of(measurement: Measurement, outcome: Outcome) -> str:
    if measurement.wrong:
        return "wrong"
    if outcome.winner and measurement.operator == outcome.winner.operator:
        return "winner"
    if measurement.rounds == max(each.rounds for each in outcome.measurements):
        return "finalist"
    return "dropped" if measurement.rounds else "pruned"
