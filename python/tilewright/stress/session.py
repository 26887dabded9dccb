"""What the checks share: the device, the options, and the record of faults."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from tilewright._measuring.device import is_lost
from tilewright.stress.watchdog import watchdog

_PATIENCE_SECONDS = 120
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

    def choose(self, names: list[str]) -> list[str]:
        """Of ranked operators, the first and those of the others that have run least."""
        others = sorted(names[1:], key=self.runs.__getitem__)
        chosen = names[:1] + (others if self.every_operator else others[:_RARE_OPERATORS])
        self.runs.update(chosen)
        return chosen

    def attempt(self, title: str, step: Callable[[], str | None]) -> None:
        """Runs a step that returns a fault or None. Faults are printed as they are found."""
        on_gpu = self.device.type == "cuda"
        with watchdog(_PATIENCE_SECONDS, lambda: _give_up(title)) if on_gpu else nullcontext():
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
    print(f"FAILED {title}\n  no result after {_PATIENCE_SECONDS} s", flush=True)
    os._exit(1)
