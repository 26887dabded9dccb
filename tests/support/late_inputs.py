"""Runs a call whose input is still being written by the kernel before it."""

import pytest
import torch
from harness import each_operator


def late_writer():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels overlap only from sm_90")
    return pytest.importorskip("late_copy").late_copy


def check_with_late(problem, indices, fault_of, **options):
    """Until the last moment, the indices hold half of their true values."""
    write_late, true = late_writer(), indices.clone()

    def check(name):
        for _ in range(2):  # A first call may be too slow to start early.
            indices.copy_(true // 2)
            write_late(indices, true)
            result = problem.run(backend=name, **options)
        return fault_of(result)

    each_operator(problem.operators(), problem, check)
