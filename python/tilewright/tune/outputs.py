"""The files that the command writes. Each is whole at every moment, whatever stops the process."""

import csv
import io
import os
import re
import reprlib
import subprocess
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tilewright import __version__
from tilewright._files import (
    MOST_BYTES,
    MOST_ENTRIES,
    RunningResults,
    is_stream,
    read_limited,
    require_writable,
    write_atomically,
    yaml_comments,
)
from tilewright._tuning.entries import (
    TILING_KEYS,
    Entry,
    Remarks,
    TypeFlags,
    Winner,
    line_of,
    read_entries,
    teraflops,
)
from tilewright._tuning.sizes import Gemm, Size
from tilewright.tune.tasks import Measurement, Outcome

_OUR_COMMENT = re.compile(r"^# TFLOPS: \S+ time\(us\): [\d.]+\s*")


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


def _require_plain_file(path: Path) -> None:
    needed = f"--o must name a plain file in a folder that exists, not {path}"
    if is_stream(path):
        raise ValueError(needed)
    try:
        require_writable(path)
    except OSError as error:
        raise ValueError(f"{needed}: {error}") from None


def _require_table(path: Path, header: Sequence[str], what: str) -> None:
    _require_plain_file(path)
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(1000).strip()
        if start and next(csv.reader(start.splitlines())) != list(header):
            raise ValueError(f"--o would overwrite {path}, which is not a table of {what}")


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


class ResultsFile:
    """The input's entries, with their winners so far. What else the file held comes after them.

    What a user has added to the file stays, as comments above the entry that it was written by.
    """

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        _require_plain_file(path)
        self.path = path
        self._entries = list(entries)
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
        self._comments: list[str] = []  # Above each line, and then below the last.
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
        for index, entry in enumerate(self._entries):
            self._places.setdefault(entry.size, []).append(index)
        self._comments = [""] * len(self._entries)
        *above, below = self._earlier_comments()
        for entry, comments in zip(self._earlier, above, strict=True):
            if not has_a_line(entry):
                self._comments.append(comments)
                continue
            namesakes = (i for i in self._places[entry.size] if self._entries[i].name == entry.name)
            index = next(namesakes, self._places[entry.size][0])
            self._comments[index] += comments
            if not self._entries[index].name:
                self._entries[index] = replace(self._entries[index], name=entry.name)
        self._comments.append(below)
        self._lines = [line_of(replace(e, winner=held.get(e.size))) for e in self._entries]
        self._lines += map(line_of, others)
        return held

    def _earlier_comments(self) -> list[str]:
        """Those of each earlier entry, with its unknown keys, and then those after the last."""
        starts = [entry.line for entry in self._earlier]
        comments = [""] * (len(starts) + 1)
        for line, comment in yaml_comments(self._known).items():
            if text := _OUR_COMMENT.sub("", comment):
                comments[bisect_left(starts, line)] += f"{'# ' * (text[0] != '#')}{text}\n"
        for index, entry in enumerate(self._earlier):
            for key, value in entry.unknown.items():
                shown = repr(value) if isinstance(value, str) else reprlib.repr(value)
                comments[index] += f"# {key!r}: {shown}\n"
        return comments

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
        lines = zip(self._comments, [*self._lines, ""], strict=True)
        data = "".join(comments + line for comments, line in lines).encode()
        if len(data) > MOST_BYTES:  # It could not be read again.
            raise ValueError(f"{self.path} would have over {MOST_BYTES >> 20} MiB: use another --o")
        write_atomically(self.path, data)
        self._known = data

    def _contents(self) -> bytes:
        return read_limited(self.path) if self.path.exists() else b""


def _trans_m_n_k(size: Size) -> tuple[str, int, int, int]:
    if isinstance(size, Gemm):
        return size.layouts, size.m, size.n, size.k
    return size.operation, size.q_len, size.kv_len, size.dim


class BenchmarkTable(RunningResults):
    """tune_gemm's CSV, with a row for each entry that has been timed, in the input's order."""

    _HEADER = ("trans", "M", "N", "K", "TFLOPS", "us")

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        _require_table(path, self._HEADER, "times")
        super().__init__(path)
        self._order = [(entry.size, entry.winner) for entry in entries]
        self._rows: dict[tuple[Size, Winner | None], tuple[object, ...]] = {}

    def add(self, size: Size, stored: Winner | None, microseconds: float) -> None:
        row = (*_trans_m_n_k(size), teraflops(size, microseconds), f"{microseconds:.2f}")
        self._rows[size, stored] = row
        rows = [self._rows[key] for key in self._order if key in self._rows]
        self.save(_as_csv([self._HEADER, *rows]))


class CandidateTable:
    """What `--keep` keeps: a row for each operator of each size. Later runs add theirs."""

    _HEADER = (
        *("size", "trans", "M", "N", "K", "operator", *TILING_KEYS),
        *("status", "estimate_us", "us", "default_us", "rounds", "launches"),
    )

    def __init__(self, results: Path) -> None:
        self.path = results.with_name(f"{results.stem}.candidates.csv")
        _require_table(self.path, self._HEADER, "candidates")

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
        write_atomically(self.path, self._whole_rows() + _as_csv(rows).encode())

    def _whole_rows(self) -> bytes:
        """What the file holds, without a last row that was cut short."""
        data = self.path.read_bytes() if self.path.exists() else b""
        rows, end, last = data.rpartition(b"\n")
        is_whole = last.rstrip(b",").count(b",") >= len(self._HEADER) - 1
        whole = rows + end + (last + b"\n") * is_whole
        return whole if whole.strip() else _as_csv([self._HEADER]).encode()


def status_of(measurement: Measurement, outcome: Outcome) -> str:
    if measurement.wrong:
        return "wrong" if measurement.operator in outcome.faults else "left out"
    if outcome.winner and measurement.operator == outcome.winner.operator:
        return "winner"
    if measurement.rounds == max(each.rounds for each in outcome.measurements):
        return "finalist"
    return "dropped" if measurement.rounds else "pruned"
