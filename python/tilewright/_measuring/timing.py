"""Side-by-side timing that holds on a card whose clock follows its power draw.

Such a card runs a short burst much faster than sustained work, and starts fast after a rest. Its
clock then swings, about once a second, for several seconds. So each contender runs for a long
window, the contenders take turns, and the order flips every round.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

# Takes a number of passes over the calls, and returns the mean microseconds of one call.
Timer = Callable[[int], float]

_BYTES_TO_FLUSH_L2 = 250e6
_MOST_INPUT_SETS = 48


def input_sets(working_set: float, device: torch.device) -> int:
    """How many sets of inputs to go through, so that each has left L2 before its next turn."""
    if device.type == "cpu":
        return 1
    return min(math.ceil(_BYTES_TO_FLUSH_L2 / working_set), _MOST_INPUT_SETS)


def make_timer(calls: Sequence[Callable[[], object]], device: torch.device) -> Timer:
    """On a GPU the calls become one graph, so that the host's time stays out of the figure."""

    def one_pass() -> None:
        for call in calls:
            call()

    def on_cpu(passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            one_pass()
        return (time.perf_counter() - start) * 1e6 / (passes * len(calls))

    if device.type == "cpu":
        return on_cpu
    calls[0]()  # Whatever a library sets up on first use must happen outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        one_pass()
    graph.replay()

    def on_gpu(passes: int, _inputs: object = calls) -> float:  # A graph does not own its inputs.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(passes):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (passes * len(calls))

    return on_gpu


def race(timers: Sequence[Timer], calls: int, window_ms: float, rounds: int) -> list[list[float]]:
    """Each timer's microseconds a call, in every round. A pass makes `calls` calls."""

    def passes_in_window(microseconds: float) -> int:
        return max(round(window_ms * 1e3 / (microseconds * calls)), 1)

    # Two untimed windows each refine the estimate, and outlast the worst of the clock's swings.
    passes = [passes_in_window(timer(2 * passes_in_window(timer(1)))) for timer in timers]
    samples: list[list[float]] = [[] for _ in timers]
    order = list(range(len(timers)))
    for _ in range(rounds):
        for index in order:
            if settling := passes[index] // 4:  # The clock adapts to the new load.
                timers[index](settling)
            samples[index].append(timers[index](passes[index]))
        order.reverse()
    return samples


def host_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time for which a call holds the calling thread, with the device's queue short."""
    samples = []
    for _ in range(10):
        torch.get_device_module(device).synchronize()
        for _ in range(50):
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6
