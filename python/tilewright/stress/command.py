"""One run of `tilewright stress`: each check in turn, past any operator that hangs or crashes."""

import time
from collections.abc import Callable, Iterable

from tilewright._measuring.isolation import Caller, StepLostError
from tilewright.stress import bare, concurrency, limits, random_checks
from tilewright.stress.session import DeviceLostError, Session

_CHECKS: dict[str, Callable[[Session], str]] = {
    "cases": random_checks.cases,
    "repeats": concurrency.repeats,
    "threads": concurrency.threads,
    "indices": random_checks.indices,
    "sizes": limits.sizes,
    "memory": limits.memory,
    "bare": bare.cases,
}


def _check(name: str, session: Session) -> tuple[str, Session]:
    """A worker changes its own copy of the session, so that comes back too."""
    return _CHECKS[name](session), session


def _check_survivors(name: str, session: Session, caller: Caller) -> tuple[str, Session]:
    """After each loss, the check starts again without the operator that is to blame."""
    while True:
        try:
            return caller.call(_check, name, session)
        except StepLostError as lost:
            session.failures += 1
            print(f"FAILED {lost.step.title or f'--only {name}'}\n  {lost}", flush=True)
            if not (culprits := set(lost.step.operators) - session.left_out):
                return "cut short", session
            session.left_out |= culprits


def run(names: Iterable[str], session: Session, caller: Caller) -> int:
    for name in names:
        start, before = time.perf_counter(), session.failures
        try:
            summary, session = _check_survivors(name, session, caller)
        except DeviceLostError:
            print("FAILED: the device is lost to this process, so nothing later has run.")
            return 1
        failures, seconds = session.failures - before, time.perf_counter() - start
        verdict = f"{failures:,} FAILED" if failures else "passed"
        print(f"{name}: {summary}: {verdict} ({seconds:.1f} s)", flush=True)
    if runs := [f"{n} {session.runs[n]:,}" for n in session.never_run if n not in session.left_out]:
        print(f"Random cases on operators that had never run: {', '.join(runs)}")
    if session.left_out:
        print(f"Left out after a hang or a crash: {', '.join(sorted(session.left_out))}")
    print("FAILED" if session.failures else "PASSED")
    return int(session.failures > 0)
