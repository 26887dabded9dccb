"""What grading finds, and the contest's arithmetic on it."""

import statistics
from dataclasses import dataclass, field
from datetime import datetime

from tilewright.judge.suite import Case


@dataclass
class Outcome:
    """One case, probe or timed shape."""

    name: str
    case: Case
    tiling: tuple[int, int] | None = None
    error: str | None = None
    reference_seconds: float = 0.0
    entry_seconds: float = 0.0

    @property
    def ratio(self) -> float:
        """The entry's speed over the reference's. A shape that failed scores 0."""
        return 0.0 if self.error else self.reference_seconds / self.entry_seconds

    @property
    def warning(self) -> str | None:
        """A tile that leaves a remainder is legal, but a common cause of wrong last rows."""
        length = self.case.shape[2]
        sizes = zip(("BM", "BN"), self.tiling or (), strict=False)
        uneven = [
            f"{name}={size} does not divide N={length}" for name, size in sizes if length % size
        ]
        return ", ".join(uneven) or None


@dataclass
class Result:
    """One entry's grade, with all that led to it."""

    path: str
    tests_total: int = 0
    device: str | None = None
    suite: str | None = None
    timestamp: str = field(
        default_factory=lambda: datetime.now().astimezone().isoformat("T", "seconds")
    )
    static_passed: bool = False
    violations: list[str] = field(default_factory=list)
    cases: list[Outcome] = field(default_factory=list)
    probes: list[Outcome] = field(default_factory=list)
    timings: list[Outcome] = field(default_factory=list)
    error: str | None = None  # Why the entry never ran.
    untimed: str | None = None  # Why it has no performance points.
    missing: bool = False
    judge_crashed: bool = False
    finished: bool = True  # False if the judge crashed or was stopped first: there is no grade.

    @property
    def tests_passed(self) -> int:
        """How many of the cases that earn points passed."""
        return sum(outcome.error is None for outcome in self.cases)

    @property
    def correctness_passed(self) -> bool:
        """Whether they all did."""
        return self.tests_passed == self.tests_total > 0

    @property
    def correctness_grade(self) -> float:
        """40 x the share passed, to one decimal."""
        return round(40 * self.tests_passed / self.tests_total, 1) if self.cases else 0.0

    @property
    def performance_grade(self) -> float:
        """60 x the mean ratio, to one decimal, with no cap."""
        if self.untimed or not self.timings:
            return 0.0
        return round(60 * statistics.fmean(outcome.ratio for outcome in self.timings), 1)

    @property
    def total(self) -> float:
        """The sum of the two parts, free of binary rounding."""
        return round(self.correctness_grade + self.performance_grade, 1)

    @property
    def grade(self) -> int:
        """The integer part of the sum."""
        return int(self.total)
