"""What the command prints: a line for each size as it ends, and a summary."""

import statistics
import sys
from collections import Counter
from collections.abc import Sequence

from tilewright._tuning.entries import Entry, Winner, teraflops
from tilewright._tuning.sizes import Size
from tilewright.tune.outputs import status_of
from tilewright.tune.tasks import Outcome


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _gains(winner: Winner) -> dict[str, float]:
    """The winner's speed over each rival's."""
    peer = "torch" if winner.device.startswith("CPU") else "cuBLAS"
    times = {"default": winner.default_microseconds, peer: winner.peer_microseconds}
    own = winner.microseconds
    return {rival: time / own for rival, time in times.items() if time and own}


class Report:
    def __init__(self, entries: Sequence[Entry], total: int, verbose: bool) -> None:
        self._names = {entry.size: entry.name for entry in entries}
        self._total, self._verbose = total, verbose
        self._passed_over = False
        self.outcomes: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if outcome.passed_over and not self._passed_over:
            note(f"the default stands in where a stored winner cannot run: {outcome.passed_over}")
            self._passed_over = True
        size, total = outcome.task.size, str(self._total)
        label = f"{self._names[size]} {size}".strip()
        parts = "; ".join(_findings(size, outcome)) or "no right result"
        lines = [f"[{len(self.outcomes):{len(total)}}/{total}] {label}: {parts}"]
        lines += [f"  WRONG: {operator}: {fault}" for operator, fault in outcome.faults.items()]
        for operator, cause in outcome.casualties.items():
            lines.append(f"  FAILED: {operator} {cause}; it is left out from here on")
        if self._verbose:
            lines += [
                f"  {each.operator:48} {status_of(each, outcome):8} estimate {each.estimate:9.1f}"
                + f", measured {each.microseconds:9.1f} us" * bool(each.rounds)
                for each in outcome.measurements
            ]
        print("\n".join(lines), flush=True)

    def summarise(self, winners: Sequence[Winner]) -> None:
        gains = [_gains(winner) for winner in winners]
        for rival in dict.fromkeys(rival for each in gains for rival in each):
            ratios = [each[rival] for each in gains if rival in each]
            print(
                f"Speed over {'the ' * (rival == 'default')}{rival}:"
                f" {statistics.geometric_mean(ratios):.3f}x (geometric mean of {len(ratios)}),"
                f" from {min(ratios):.3f}x to {max(ratios):.3f}x"
            )
        counts = {
            "skipped": sum(bool(each.skipped) for each in self.outcomes),
            "failed": sum(bool(each.error) for each in self.outcomes),
            "had a wrong result": sum(bool(each.faults) for each in self.outcomes),
            "lost an operator": sum(bool(each.casualties) for each in self.outcomes),
        }
        for what, count in counts.items():
            if count:
                print(f"{count} of {counted(self._total, 'size')} {what}.")

    def break_down(self, own_seconds: dict[str, float]) -> None:
        seconds = Counter(own_seconds)
        for outcome in self.outcomes:
            seconds.update(outcome.seconds)
        print("Time breakdown, summed over the workers:")
        for phase, spent in seconds.items():
            print(f"  {phase:17} {spent:8.2f} s")


def _findings(size: Size, outcome: Outcome) -> list[str]:
    parts = []
    if winner := outcome.winner:
        time = winner.microseconds
        gains = "".join(f", {gain:.2f}x {rival}" for rival, gain in _gains(winner).items())
        parts.append(f"{winner.operator}, {time:.2f} us, {teraflops(size, time)} TFLOPS{gains}")
    if outcome.compared:
        parts.append("Correct" if winner else f"{outcome.compared}: Correct")
    if outcome.skipped:
        parts.append(f"skipped: {outcome.skipped}")
    if outcome.error:
        parts.append(f"FAILED: {outcome.error}")
    return parts
