"""What passes between the command and its workers."""

from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum

from tilewright._measuring.isolation import TIME_LIMIT
from tilewright._tuning.entries import Tiling, Winner
from tilewright._tuning.sizes import Size


class Effort(IntEnum):
    """As in include/tilewright/tuning.h."""

    DEFAULT_ONLY = 0
    PRUNED = 1
    EXHAUSTIVE = 2


@dataclass(frozen=True, kw_only=True)
class Method:
    """How sizes are timed. Each field is the flag of that name."""

    iters: int = 1000
    final_ms: int = 150
    init_type: str = "randn"
    rotating_tensor: int = 0
    no_warmup: bool = False
    icache_flush: bool = False
    bias_vector: bool = False
    exhaustive: bool = False

    def flags(self) -> str:
        """Those that differ from their defaults, as they would be typed."""
        changed = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        return " ".join(f"--{name}" + f" {v}" * (v is not True) for name, v in changed.items())


class Action(Enum):
    TUNE = "tune"
    BENCHMARK = "benchmark"  # Time the stored winner, or else the default.
    COMPARE = "compare"  # Only check that one's result.


@dataclass(frozen=True)
class Task:
    size: Size
    action: Action
    method: Method
    stored: Winner | None = None
    compare: bool = False  # Check a plain call, with the winner loaded.
    left_out: frozenset[str] = frozenset()  # Operators that have hung or crashed.


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """As in include/tilewright/tuning.h."""

    operator: str
    tiling: Tiling
    estimate: float
    rounds: int
    launches: int
    microseconds: float
    default_microseconds: float
    wrong: bool


@dataclass
class Outcome:
    task: Task
    winner: Winner | None = None
    measurements: list[Measurement] = field(default_factory=list)
    compared: str = ""  # The operator that a plain call ran, if its result was right.
    faults: dict[str, str] = field(default_factory=dict)  # What is wrong, by operator.
    casualties: dict[str, str] = field(default_factory=dict)  # How each hung or crashed.
    passed_over: str = ""  # Why the stored winner was not used.
    skipped: str = ""  # Why this device cannot take the size.
    error: str = ""  # How the device or the process failed.
    seconds: dict[str, float] = field(default_factory=dict)  # By phase.


@dataclass(frozen=True)
class Seat:
    """Where a worker is to run."""

    gpu: int | None  # None for the CPU, which also stands in where no GPU is usable.
    threads: int | None = None
    neighbours: int = 1  # The workers on its machine, itself included.
    time_limit: int = TIME_LIMIT  # Seconds for a call of an operator that has never run.
