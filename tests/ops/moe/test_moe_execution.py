"""Graphs, streams, threads and repeated bits."""

from dataclasses import replace

import pytest
import torch
from cases import E4M3, sized
from execution import (
    check_late_indices,
    check_on_the_second_gpu,
    check_replay,
    check_same_bits,
    check_threads,
)
from product_cases import operands

from tilewright.testing import expert_layer

each_type = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


def build(device, fp8=False, seed=0):
    """On a GPU, K is long enough to be split."""
    spec = operands(device, seed=seed)
    if fp8:
        spec = replace(spec, b_dtype=E4M3, scales=(None, "block"))
    return expert_layer(40, 6, 3, sized(device, cpu=64, gpu=1024), 128, spec)


@each_type
def test_a_replay_reads_new_inputs(device, fp8):
    check_replay(build(device, fp8), build(device, fp8, seed=1), device)


def test_expert_ids_written_late_by_the_previous_kernel(device):
    problem = build(device)
    check_late_indices(problem, problem.expert_ids, device)


@each_type
def test_the_same_bits_beside_a_busy_stream(device, fp8):
    check_same_bits(build(device, fp8), device)


def test_threads_that_call_at_once(device):
    check_threads([build(device, fp8, seed) for fp8 in (False, True) for seed in range(2)], device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_type
def test_data_on_another_device_than_the_current(fp8):
    check_on_the_second_gpu(build(torch.device("cuda:1"), fp8))
