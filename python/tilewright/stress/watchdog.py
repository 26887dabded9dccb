"""Tells a hung GPU from a slow machine: on a slow one, the program still moves."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOKS = 50  # Within the patience.


@contextmanager
def watchdog(patience: float, give_up: Callable[[], object]) -> Iterator[None]:
    """Calls `give_up` from another thread if no thread moves for `patience` seconds on end."""
    done = threading.Event()

    def watch() -> None:
        last, unmoved = None, 0
        while unmoved < _LOOKS:
            if done.wait(patience / _LOOKS):
                return
            now = _positions()
            last, unmoved = now, unmoved + 1 if now == last else 0
        give_up()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _positions() -> list[tuple[int, int]]:
    """The instruction that each call in progress is at, leaving out background threads."""
    frames, positions = sys._current_frames(), []
    for thread in threading.enumerate():
        frame = None if thread.daemon else frames.get(thread.ident or 0)
        while frame:
            positions.append((id(frame), frame.f_lasti))  # A kept frame would keep its tensors.
            frame = frame.f_back
    frames.clear()  # It holds this call's own frame, which would make a cycle.
    return positions
