"""Checks of graphs, streams, threads and repeated bits, for `gemm`, `grouped_gemm` and `moe`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from cases import BF16, normal, sized
from harness import each_operator, record, side_streams
from product_cases import destination

from tilewright.testing import ProductExpectation
from tilewright.testing.memory import bits


def repeats(device, name):
    """The library's own choice gets the most."""
    return sized(device, cpu=2, gpu=20 if name else 1000)


def check_replay(problem, other, device):
    """A launch on any stream but the capturing one, or a host sync, fails this."""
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


def check_late_indices(problem, indices, device):
    expectation, out = ProductExpectation(problem), destination(problem)
    indices = indices.view(-1)
    terms = indices.new_zeros(len(indices), sized(device, cpu=999, gpu=1 << 24) // len(indices))
    terms[:, -1] = indices

    def check(name):
        out.fill_(torch.nan)
        indices.zero_()
        torch.sum(terms, dim=1, dtype=indices.dtype, out=indices)
        return expectation.fault(problem.run(backend=name, out=out))

    each_operator(problem.operators(out=out), problem, check)


def check_same_bits(problem, device):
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


def check_threads(problems, device):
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


def check_on_the_second_gpu(problem):
    with torch.cuda.device(0):
        out = problem.run()
        assert torch.cuda.current_device() == 0
    assert ProductExpectation(problem).fault(out) is None
