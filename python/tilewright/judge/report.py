"""Words a result in each form: the verdict line, the JSON file, the summary, the leaderboard."""

from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from tilewright.judge.results import Outcome, Result

UNFINISHED = "unfinished"
_BAR_WIDTH = 40
# The least grade of each band. Correctness alone earns 40, and the reference 100.
_LABELS = ((100, "Excellent"), (80, "Very good"), (60, "Good"), (40, "Pass"), (0, "Fail"))


def case_line(outcome: Outcome) -> str:
    """A case or a probe, in one line."""
    return _line(outcome, "PASS")


def timing_line(outcome: Outcome) -> str:
    """A timed shape, in one line."""
    entry, reference = outcome.entry_seconds * 1e6, outcome.reference_seconds * 1e6
    times = f"{entry:.1f} us, reference {reference:.1f} us, ratio {outcome.ratio:.4g}"
    return _line(outcome, times)


def _line(outcome: Outcome, success: str) -> str:
    tile = " BM={} BN={}".format(*outcome.tiling) if outcome.tiling else ""
    finding = f"FAIL: {outcome.error}" if outcome.error else success
    warning = f" (warning: {outcome.warning})" if outcome.warning else ""
    return f"{outcome.name}, {outcome.case}{tile}: {finding}{warning}"


def _remarks(result: Result) -> list[str]:
    """Why points were out of reach."""
    lines = [f"rejected by the static check, {violation}" for violation in result.violations]
    if result.error:
        lines.append(result.error if result.finished else f"{UNFINISHED}: {result.error}")
    if result.untimed:
        lines.append(f"no performance points: {result.untimed}")
    return lines


def verdict(result: Result) -> dict[str, Any]:
    """The contest's one line of standard output."""
    parts = f"correctness {result.correctness_grade:g} + performance {result.performance_grade:g}"
    lines = [case_line(outcome) for outcome in result.cases]
    lines += [case_line(outcome) for outcome in result.probes if outcome.error]
    lines += [timing_line(outcome) for outcome in result.timings]
    grade: int | None = result.grade
    if result.judge_crashed:
        parts = "judge crashed"
    elif not result.finished:
        parts, grade = UNFINISHED, None
    return {
        "verdict": parts,
        "score": grade,
        "comment": "\n".join(lines + _remarks(result)),
    }


def details(result: Result) -> dict[str, Any]:
    """The contents of `--output-json`: the contest's keys, then ours."""
    outcomes = [*result.cases, *result.timings]
    return {
        "submission_file": result.path,
        "timestamp": result.timestamp,
        "static_analysis_passed": result.static_passed,
        "static_violations": result.violations,
        "correctness_passed": result.correctness_passed,
        "tests_passed": result.tests_passed,
        "tests_total": result.tests_total,
        "correctness_details": [_case_details(n, o) for n, o in enumerate(result.cases, 1)],
        "correctness_grade": result.correctness_grade if result.finished else None,
        "perf_details": [_timing_details(outcome) for outcome in result.timings],
        "perf_grade": result.performance_grade if result.finished else None,
        "grade": result.grade if result.finished else None,
        "probe_details": [_case_details(outcome.name, outcome) for outcome in result.probes],
        "warnings": [f"{o.name}: {o.warning}" for o in outcomes if o.warning],
        "remarks": _remarks(result),
        "device": result.device,
        "suite": result.suite,
    }


def _case_details(test: int | str, outcome: Outcome) -> dict[str, Any]:
    finding = f"FAIL: {outcome.error}" if outcome.error else "PASS"
    return {"test": test, "config": str(outcome.case), "result": finding}


def _timing_details(outcome: Outcome) -> dict[str, Any]:
    rows, columns = outcome.tiling or (None, None)
    shape = {"config": str(outcome.case), "BM": rows, "BN": columns}
    if outcome.error:
        return shape | {"error": outcome.error, "ratio": 0}
    return shape | {
        "ref_time_us": outcome.reference_seconds * 1e6,
        "student_time_us": outcome.entry_seconds * 1e6,
        "ratio": outcome.ratio,
    }


def summary(result: Result) -> str:
    """The end of an entry's log. A full bar is the reference's 100."""
    if not result.finished:
        return "\n".join(_remarks(result))
    filled = min(_BAR_WIDTH, result.grade * _BAR_WIDTH // 100)
    bar = "█" * filled + "░" * (_BAR_WIDTH - filled)
    label = next(label for least, label in _LABELS if result.grade >= least)
    passed = f"{result.tests_passed} of {result.tests_total} tests passed"
    return "\n".join(
        [
            *_remarks(result),
            f"Summary of {result.path}",
            f"  Correctness  {result.correctness_grade:g} / 40 ({passed})",
            f"  Performance  {result.performance_grade:g} (the reference earns 60)",
            f"  Grade        [{bar}] {result.grade}  {label}",
        ]
    )


def ranked(results: Sequence[Result]) -> list[tuple[int | None, Result]]:
    """Best first, by the sum before it is cut to an integer. Equal sums share a rank.

    Unfinished entries come last, and have none.
    """
    ordered = sorted(results, key=lambda result: (not result.finished, -result.total))
    totals = [result.total for result in ordered]
    return [(totals.index(r.total) + 1 if r.finished else None, r) for r in ordered]


def score(result: Result) -> str:
    """The grade, as the score file and the leaderboard give it."""
    return str(result.grade) if result.finished else UNFINISHED


def leaderboard(results: Sequence[Result]) -> Table:
    """A table of the entries, with the first thing that went wrong for each."""
    table = Table(title="Leaderboard")
    for heading in ("Rank", "Submission", "Grade", "Correctness", "Performance", "Note"):
        is_text = heading in ("Submission", "Note")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for rank, result in ranked(results):
        outcomes = [*result.cases, *result.probes, *result.timings]
        notes = [f"{o.name}: {o.error}" for o in outcomes if o.error] + _remarks(result)
        parts = f"{result.correctness_grade:g}", f"{result.performance_grade:g}"
        if not result.finished:
            parts = "", ""
        cells = (rank or "", result.path, score(result), *parts, notes[0] if notes else "")
        table.add_row(*(Text(str(cell)) for cell in cells))  # As text, never as markup.
    return table
