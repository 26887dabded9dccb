"""Graphs, streams, threads and repeated bits, for `gemm`, `grouped_gemm` and `moe`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP32, normal, sized
from harness import each_operator, record, side_streams
from product_cases import MAIN_TYPES, destination, fill, operands

from tilewright.testing import ProductExpectation, expert_layer, gemm_problem, grouped_problem
from tilewright.testing.memory import bits

CALLS = ["gemm", "unaligned gemm", "grouped", "moe", "fp8 moe"]


def build(call, device, seed=0):
    """On a GPU the sums are long enough to be split."""
    depth, spec = sized(device, cpu=256, gpu=4096), operands(device, seed=seed)
    if call == "gemm":
        return gemm_problem(70, 384, depth, spec)
    if call == "unaligned gemm":
        return gemm_problem(70, 136, depth + 1, replace(spec, layouts=("contiguous", "odd_rows")))
    if call == "grouped":
        return grouped_problem([3, 0, 140, 17], 136, depth, spec, padding=9)
    if call == "fp8 moe":
        spec = replace(spec, b_dtype=E4M3, scales=(None, "block"))
    return expert_layer(40, 6, 3, depth // 4, 128, spec)


def repeats(device, name):
    """The library's own choice gets the most."""
    return sized(device, cpu=2, gpu=20 if name else 1000)


@pytest.mark.parametrize("call", CALLS)
def test_a_replay_reads_new_inputs(device, call):
    """A launch on any stream but the capturing one, or a host sync, fails this."""
    problem, other = build(call, device), build(call, device, seed=1)
    other = replace(other, options=problem.options)
    first, expectation = [t.clone() for t in problem.arguments], ProductExpectation(other)

    def load(tensors):
        for tensor, values in zip(problem.arguments, tensors, strict=True):
            bits(tensor).copy_(bits(values))

    def check(name):
        load(first)
        replay = record(lambda: problem.run(backend=name), device)
        replay()
        load(other.arguments)
        return expectation.fault(replay())

    each_operator(problem.operators(), problem, check)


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


@pytest.mark.parametrize("call", ["grouped", "moe"])
def test_indices_written_late_by_the_previous_kernel(device, call):
    problem = build(call, device)
    expectation, out = ProductExpectation(problem), destination(problem)
    indices = (problem.offsets if call == "grouped" else problem.expert_ids).view(-1)
    terms = indices.new_zeros(len(indices), sized(device, cpu=999, gpu=1 << 24) // len(indices))
    terms[:, -1] = indices

    def check(name):
        out.fill_(torch.nan)
        indices.zero_()
        torch.sum(terms, dim=1, dtype=indices.dtype, out=indices)
        return expectation.fault(problem.run(backend=name, out=out))

    each_operator(problem.operators(out=out), problem, check)


@pytest.mark.parametrize("fed", ["a", "b"])
def test_a_product_waits_for_the_product_that_feeds_it(device, fed):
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
    problem = build(call, device)
    if "moe" not in call:
        problem = problem.with_options(out_dtype=FP32)  # 16 bits would hide the order of a sum.
    busywork = normal((sized(device, cpu=16, gpu=1024),) * 2, device, BF16)

    def check(name):
        module, (busy,) = side_streams(device, 1)
        outs = []
        for run in range(repeats(device, name)):
            if run % 4 == 0:
                with module.stream(busy):
                    busywork @ busywork
            outs.append(bits(problem.run(backend=name)))
        different = int((torch.stack(outs) != outs[0]).flatten(1).any(dim=1).sum())
        return f"{different} of {len(outs)} runs differ" if different else None

    each_operator([None, *problem.operators()], problem, check)


def test_threads_that_call_at_once(device):
    problems = [build(call, device) for call in CALLS]
    module, streams = side_streams(device, len(problems))

    def work(problem, stream):
        with module.stream(stream):
            return [problem.run() for _ in range(sized(device, cpu=3, gpu=50))]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems, streams))
    module.synchronize()
    for problem, outs in zip(problems, results, strict=True):
        assert ProductExpectation(problem).fault(outs[0]) is None
        assert (torch.stack(outs) == outs[0]).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("call", CALLS)
def test_data_on_another_device_than_the_current(call):
    problem = build(call, torch.device("cuda:1"))
    with torch.cuda.device(0):
        out = problem.run()
        assert torch.cuda.current_device() == 0
    assert ProductExpectation(problem).fault(out) is None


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
