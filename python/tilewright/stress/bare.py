"""Random cases for a sanitizer to watch, which poison would blind.

Poison is memory that is both allocated and written, so neither a stray read of it nor a missing
write to it is an error. Here each case is made on the CPU, and only the memory that its tensors
span is copied to the device. No kernel but ours runs there, and no result is checked.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from tilewright.stress.dice import Dice
from tilewright.stress.random_checks import all_draws, corrupt, some_indices
from tilewright.stress.session import Session
from tilewright.testing.invocation import Invocation, PlainCall
from tilewright.testing.memory import bits

_ALIGNMENT = 16  # In elements. A copy keeps its place within this many.


def _span(view: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    start = int(view.storage_offset())
    return range(start, start + (last + 1 if view.numel() else 0))


def _without_guards(problem: Invocation, device: torch.device) -> PlainCall:
    """Views that share memory still do."""
    by_memory = defaultdict(list)
    for view in problem.tensors():
        by_memory[view.untyped_storage().data_ptr(), view.dtype].append(view)
    copies = {}
    for views in by_memory.values():
        start = min(_span(view).start for view in views) // _ALIGNMENT * _ALIGNMENT
        size = max(_span(view).stop for view in views) - start
        memory = bits(views[0]).as_strided((size,), (1,), start).to(device, copy=True)
        for view in views:
            place = (view.shape, view.stride(), _span(view).start - start)
            copies[id(view)] = memory.as_strided(*place).view(view.dtype)
    arguments = tuple(
        copies[id(x)] if isinstance(x, Tensor) else x.map(lambda view: copies[id(view)])
        for x in problem.arguments
    )
    options = {name: copies.get(id(value), value) for name, value in problem.options.items()}
    return PlainCall(problem.call, arguments, options)


def draw(session: Session, number: int) -> tuple[Invocation, bool]:
    """A call, and whether one of its index tensors is corrupt."""
    dice = Dice(f"bare {session.seed} {number}", torch.device("cpu"))
    draws = all_draws()
    kind = draws[number % len(draws)]
    trial = kind(dice)
    problem = trial.problem.with_options(**trial.new_outputs())
    if is_corrupt := kind in all_draws(indexed=True) and dice.chance(0.5):
        corrupt(some_indices(problem, dice), dice)
    return _without_guards(problem, session.device), is_corrupt


def cases(session: Session) -> str:
    def run(problem: Invocation, backend: str, *, may_refuse: bool) -> None:
        with suppress(*[ValueError] * may_refuse):
            problem.run(backend=backend)

    used, corrupted = [], 0
    for number in session.cases:
        problem, is_corrupt = draw(session, number)
        corrupted += is_corrupt
        for name in session.choose(problem.operators()):
            title = f"{name} with --only bare --seed {session.seed} --case {number}: {problem}"
            session.attempt(title, partial(run, problem, name, may_refuse=is_corrupt), name)
            used.append(name)
    return (
        f"{len(session.cases):,} cases, {corrupted:,} of them with corrupt index tensors,"
        f" in {len(used):,} calls on {len(set(used))} operators"
    )
