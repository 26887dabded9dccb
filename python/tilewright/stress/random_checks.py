"""The checks on random cases: their results, and what corrupt index tensors do to them."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tilewright.stress.dice import Dice
from tilewright.stress.session import Session
from tilewright.testing.invocation import Invocation
from tilewright.testing.memory import bits, poisoned_allocations
from tilewright.testing.trials import Trial, stray_writes

Draw = Callable[[Dice], Trial]

# A module named *_cases lists its DRAWS, and among them those that are INDEXED by a tensor.
_MODULES = [
    importlib.import_module(f"tilewright.stress.{path.stem}")
    for path in sorted(Path(__file__).parent.glob("*_cases.py"))
]
_CASES_A_CORRUPTION = 10


def all_draws(*, indexed: bool = False) -> list[Draw]:
    return [draw for module in _MODULES for draw in (module.INDEXED if indexed else module.DRAWS)]


def _run_cases(
    session: Session,
    check: str,
    draws: Sequence[Draw],
    numbers: range,
    fault: Callable[[Trial, str, str], str | None],
) -> int:
    """Returns how many calls were checked."""
    before = session.runs.total()
    for number in numbers:
        seed = f"{check} {session.seed} {number}"
        trial = draws[number % len(draws)](Dice(seed, session.device))
        title = f"--only {check} --seed {session.seed} --case {number}: {trial}"
        if not (names := trial.operators()):
            session.attempt(title, lambda: "no operator supports it")
        for name in session.choose(names):
            session.attempt(f"{name} with {title}", partial(fault, trial, name, seed), name)
    return session.runs.total() - before


def cases(session: Session) -> str:
    numbers, draws = session.cases, all_draws()
    calls = _run_cases(session, "cases", draws, numbers, lambda trial, name, _: trial.fault(name))
    return f"{len(numbers):,} cases in {calls:,} calls, on {len(session.runs)} operators"


def some_indices(problem: Invocation, dice: Dice) -> Tensor:
    tensors = [tensor for tensor in problem.tensors() if tensor.numel()]
    return dice.pick(*(t for t in tensors if t.dtype in (torch.int32, torch.int64)))


def corrupt(indices: Tensor, dice: Dice) -> None:
    limits = torch.iinfo(indices.dtype)
    small = dice.uniform(indices.shape, -3, 3).round() * (float(indices.max()) + 2) / 2
    wild = dice.pick(-1, limits.min, limits.max, limits.max // 2, 2**31 - 1)
    wrong = small.to(indices.dtype).where(dice.uniform(indices.shape, 0, 1) < 0.5, wild)
    ranks = dice.uniform(indices.shape, 0, 1)
    chosen = (ranks < dice.pick(0.0, 0.3, 1.0)) | (ranks == ranks.min())
    indices.copy_(wrong.where(chosen, indices))


def _corruption_fault(trial: Trial, backend: str, seed: str) -> str | None:
    """The call may raise or give nonsense. It must write nowhere else, and spare the next call."""
    dice = Dice(seed, trial.problem.tensors()[0].device)
    indices = some_indices(trial.problem, dice)
    original, outputs = indices.clone(), trial.new_outputs()
    before = [bits(tensor).clone() for tensor in outputs.values()]
    corrupt(indices, dice)
    try:
        with poisoned_allocations():
            trial.run(backend, outputs)
    except ValueError:
        if not all(map(torch.equal, map(bits, outputs.values()), before)):
            return "a refused call wrote to its output"
    finally:
        indices.copy_(original)
    if fault := stray_writes(outputs):
        return fault
    fault = trial.fault(backend)
    return fault and f"in the next call: {fault}"


def indices(session: Session) -> str:
    draws = all_draws(indexed=True)
    numbers = session.cases[: max(len(session.cases) // _CASES_A_CORRUPTION, len(draws))]
    calls = _run_cases(session, "indices", draws, numbers, _corruption_fault)
    return f"{len(numbers):,} cases with corrupt index tensors, in {calls:,} calls"
