"""What the checks share: the device, the options, and the record of faults."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from tilewright._measuring.device import is_lost
from tilewright._measuring.isolation import TIME_LIMIT, is_isolated, watched
from tilewright.stress.watchdog import watchdog

_RARE_OPERATORS = 2


class DeviceLostError(Exception):
    """The CUDA context serves no further work."""


@dataclass
class Session:
    device: torch.device
    seed: int
    cases: range
    repeats: int
    every_operator: bool = False
    runs: Counter[str] = field(default_factory=Counter)  # Of random cases, by operator.
    failures: int = 0
    never_run: tuple[str, ...] = ()  # Such operators take every case that they support.
    left_out: set[str] = field(default_factory=set)  # They have hung or crashed.

    def survivors(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self.left_out]

    def choose(self, names: list[str]) -> list[str]:
        """Of ranked operators, the first, the least used others, and any that has never run."""
        names = self.survivors(names)
        untried = [name for name in names[1:] if name in self.never_run]
        others = sorted((n for n in names[1:] if n not in untried), key=self.runs.__getitem__)
        chosen = names[:1] + (others if self.every_operator else others[:_RARE_OPERATORS]) + untried
        self.runs.update(chosen)
        return chosen

    def attempt(self, title: str, step: Callable[[], str | None], *operators: str) -> None:
        """Runs a step that returns a fault or None. Faults are printed as they are found."""
        is_alone = self.device.type == "cuda" and not is_isolated()  # No parent keeps the time.
        with (
            watchdog(TIME_LIMIT, lambda: _give_up(title)) if is_alone else nullcontext(),
            watched(self.device, *operators, title=title),
        ):
            try:
                fault = step()
            except (RuntimeError, ValueError) as error:
                fault = f"{type(error).__name__}: {error}".partition("\n")[0]
            lost = is_lost(self.device)
        if fault or lost:
            self.failures += 1
            print(f"FAILED {title}\n  {fault or 'the device reports an error'}", flush=True)
        if lost:
            raise DeviceLostError


def _give_up(title: str) -> None:
    """Nothing can interrupt a thread that waits for a GPU."""
    print(f"FAILED {title}\n  no result after {TIME_LIMIT} s", flush=True)
    os._exit(1)
