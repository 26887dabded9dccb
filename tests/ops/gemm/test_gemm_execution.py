"""Graphs, streams, threads and repeated bits, for `gemm` and `grouped_gemm`."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from cases import FP32, sized
from execution import (
    check_late_indices,
    check_on_the_second_gpu,
    check_replay,
    check_same_bits,
    check_threads,
    repeats,
)
from harness import each_operator, record, side_streams
from product_cases import MAIN_TYPES, fill, operands

from tilewright.testing import ProductExpectation, gemm_problem, grouped_problem

CALLS = ["gemm", "unaligned gemm", "grouped"]


def build(call, device, seed=0):
    """On a GPU the sums are long enough to be split."""
    depth, spec = sized(device, cpu=256, gpu=4096), operands(device, seed=seed)
    if call == "gemm":
        return gemm_problem(70, 384, depth, spec)
    if call == "unaligned gemm":
        return gemm_problem(70, 136, depth + 1, replace(spec, layouts=("contiguous", "odd_rows")))
    return grouped_problem([3, 0, 140, 17], 136, depth, spec, padding=9)


@pytest.mark.parametrize("call", CALLS)
def test_a_replay_reads_new_inputs(device, call):
    check_replay(build(call, device), build(call, device, seed=1), device)


@pytest.mark.parametrize("types", MAIN_TYPES)
def test_one_graph_serves_any_offsets(device, types):
    problem = grouped_problem([150] * 4, 136, 136, operands(device, types))
    steps = [[1, 2, 3, 4], [0, 0, 0, 600], [0, 0, 0, 0], [130, 131, 131, 500], [600] * 4]
    expectations = [
        ProductExpectation(replace(problem, offsets=problem.offsets.new_tensor(step)))
        for step in steps
    ]
    offsets = problem.offsets.new_tensor(steps)

    def check(name):
        problem.offsets.copy_(offsets[0])
        replay = record(lambda: problem.run(backend=name), device)
        for step, ends, expectation in zip(steps, offsets, expectations, strict=True):
            problem.offsets.copy_(ends)
            if fault := expectation.fault(replay()):
                return f"replayed at {step}: {fault}"
        return None

    each_operator(problem.operators(), problem, check)


def test_two_streams_share_no_scratch(device):
    problems = [gemm_problem(16, 256, 16384, operands(device), out_dtype=FP32) for _ in range(2)]
    for value, problem in enumerate(problems, 1):
        fill(problem.a, value)
        fill(problem.b, 1)

    def check(name):
        module, streams = side_streams(device, 2)
        outs = [[], []]
        for _ in range(repeats(device, name)):
            for stream, problem, own in zip(streams, problems, outs, strict=True):
                with module.stream(stream):
                    own.append(problem.run(backend=name))
        module.synchronize()
        wrong = [int((torch.stack(own) != 16384 * n).sum()) for n, own in enumerate(outs, 1)]
        return f"{wrong} elements are wrong on the two streams" if any(wrong) else None

    each_operator([None, *problems[0].operators()], problems[0], check)


def test_offsets_written_late_by_the_previous_kernel(device):
    problem = build("grouped", device)
    check_late_indices(problem, problem.offsets, device)


@pytest.mark.parametrize("fed", ["a", "b"])
def test_a_gemm_waits_for_the_gemm_that_feeds_it(device, fed):
    """Weights are no safer to load early than inputs are."""
    side = sized(device, cpu=64, gpu=768)
    problem = gemm_problem(side, side, side, operands(device, layouts="kn"))
    outs = problem.a.new_empty(4, side, side)
    factor = problem.b

    def check(name):
        def chain(wait):
            source = problem.a
            for out in outs.fill_(torch.nan):
                a, b = (source, factor) if fed == "a" else (factor, source)
                source = replace(problem, a=a, b=b).run(backend=name, out=out)
                wait()
            return source

        wanted = chain(torch.get_device_module(device).synchronize).clone()
        got = record(lambda: chain(lambda: None), device)()
        return None if torch.equal(got, wanted) else "back-to-back calls give another result"

    each_operator(problem.operators(), problem, check)


@pytest.mark.parametrize("call", CALLS)
def test_the_same_bits_beside_a_busy_stream(device, call):
    # 16 bits would hide the order of a sum.
    check_same_bits(build(call, device).with_options(out_dtype=FP32), device)


def test_threads_that_call_at_once(device):
    check_threads([build(call, device) for call in CALLS], device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("call", CALLS)
def test_data_on_another_device_than_the_current(call):
    check_on_the_second_gpu(build(call, torch.device("cuda:1")))


@pytest.mark.gpu
@pytest.mark.slow
def test_tilewright_check_makes_a_gpu_raise_on_wrong_offsets():
    script = """
from tilewright.testing import Operands, grouped_problem
problem = grouped_problem([3, 4], 8, 8, Operands(device="cuda"))
problem.run()
problem.offsets[1] = 2
problem.run()
"""
    environment = os.environ | {"TILEWRIGHT_CHECK": "1"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "ValueError: offsets" in result.stderr
