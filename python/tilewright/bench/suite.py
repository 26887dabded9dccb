"""What a suite gives the runner. The runner itself knows nothing of the operation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Generic, Protocol, TypeVar

import torch

from tilewright.testing.invocation import Invocation

Call = Callable[[], Any]  # As a rule, it returns the output.
OperandType = Annotated[torch.dtype, "or int8"]  # Other types in a shape are floats.


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One row of a benchmark. A subclass's fields are the keys that users write."""

    name: str
    group: str = "own"  # Means are taken over each group.
    versus: str | None = None  # Another row, to compare our two times.
    backend: str | None = None  # Forced on this row, unless the run forces its own.

    def flops(self) -> float:
        """The arithmetic that the result needs."""
        raise NotImplementedError

    def traffic(self) -> float:
        """The bytes that must be read or written at least once."""
        raise NotImplementedError

    def footprint(self) -> float:
        """The bytes that one set of inputs and its output occupy."""
        return self.traffic()

    def working_set(self) -> float:
        """The bytes with which one call pushes other sets of inputs out of the cache."""
        return self.footprint()

    def matmul_speed(self) -> float:
        """How many times as fast as in bf16 tensor cores do this row's arithmetic."""
        return 1


@dataclass(frozen=True)
class Contender:
    """One way to compute a row. Of several with one name, the fastest counts."""

    name: str
    calls: Sequence[Call]  # One for each set of inputs.
    operator: str | None = None  # Ours name the operator that runs; peers do not.
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    refusal: str | None = None


def ours(
    problems: Sequence[Invocation], backend: str | None, name: str | None = None, **options: Any
) -> list[Contender]:
    """Our contender for a back end, or one for each operator."""
    label = name or backend or "tilewright"
    try:
        operators = problems[0].operators(backend=None if backend == "each" else backend, **options)
    except ValueError as error:
        return [Contender(label, [], refusal=str(error))]
    if not operators:
        return [Contender(label, [], refusal="no operator supports this shape")]
    if backend == "each":
        return [one for operator in operators for one in ours(problems, operator, **options)]
    calls = [
        partial(p.call, *p.arguments, backend=backend, **p.options | options) for p in problems
    ]
    return [Contender(label, calls, operators[0])]


class Judge(Protocol):
    def fault(self, out: torch.Tensor, /, *, strict: bool) -> str | None:
        """What is wrong with a result, or None."""


@dataclass(frozen=True)
class Case:
    """A shape with its inputs made. The first contender is the one that others are compared to."""

    contenders: Sequence[Contender]
    expectation: Callable[[], Judge]  # Of a sample of the first call.

    def fault(self, contender: Contender, out: torch.Tensor) -> str | None:
        """Peers are held to the accuracy rule alone. Outside the sample, all must be finite."""
        wrong = self.expectation().fault(out, strict=contender.operator is not None)
        return wrong or (None if out.isfinite().all() else "out holds NaN or infinity")


class PairCase(Case):
    """For a call with two results. Its judge sees both, and all of each."""

    def fault(self, contender: Contender, out: Any) -> str | None:
        return self.expectation().fault(out, strict=True)


@dataclass(frozen=True)
class Lineup:
    """Who takes part, and where."""

    device: torch.device
    backends: Sequence[str | None]  # "each" stands for every operator that supports the shape.
    peers: Sequence[str]
    never_run: Sequence[str] = ()  # The device's operators that have never run.
    lost: Mapping[str, str] = field(default_factory=dict)  # How an operator has hung or crashed.

    def for_row(self, shape: Shape) -> "Lineup":
        is_forced = list(self.backends) != [None]
        return self if is_forced else replace(self, backends=[shape.backend])

    def ours(self, problems: Sequence[Invocation]) -> list[Contender]:
        """Unless back ends are forced, those that have never run race the plain call."""
        contenders = [one for backend in self.backends for one in ours(problems, backend)]
        if self.never_run and list(self.backends) == [None] and not contenders[0].refusal:
            others = (name for name in problems[0].operators()[1:] if name in self.never_run)
            contenders += [one for name in others for one in ours(problems, name)]
        return contenders


S = TypeVar("S", bound=Shape)


@dataclass(frozen=True, kw_only=True)
class Suite(Generic[S]):
    name: str
    shape_type: type[S]
    prepare: Callable[[S, Lineup, int], Case]  # Makes this many sets of inputs.
    peers: Callable[[torch.device], Sequence[str]]  # Those that can be had on a device.
    # By device type, a shape for timing the host. A CPU does the work too, so it gets very little.
    probes: Mapping[str, S]
    # Microseconds on an H100 80GB HBM3 by peer and built-in row, for peers that are not installed.
    recorded: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
