"""Checks of graphs, streams, threads and repeated bits, for `gemm`, `grouped_gemm` and `moe`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cases import BF16, normal, sized
from harness import each_operator, record, side_streams
from product_cases import destination

from tilewright.testing import ProductExpectation
from tilewright.testing.memory import bits, guards_intact


def repeats(device, name):
    """The library's own choice gets the most."""
    return sized(device, cpu=2, gpu=20 if name else 1000)


def positional(problem):
    """The tensors among the positional arguments, with those of packed weights."""
    return replace(problem, options={}).tensors()


def check_replay(problem, other, device):
    """A launch on any stream but the capturing one, or a host sync, fails this."""
    other = replace(other, options=problem.options)
    first, expectation = [t.clone() for t in positional(problem)], ProductExpectation(other)

    def load(tensors):
        for tensor, values in zip(positional(problem), tensors, strict=True):
            bits(tensor).copy_(bits(values))

    def check(name):
        load(first)
        replay = record(lambda: problem.run(backend=name), device)
        replay()
        load(positional(other))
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


def check_wrong_offsets(problem, offsets, lost):
    """They raise on the CPU. On a GPU, the `lost` rows are NaN, or the largest int32."""
    corrupt = replace(problem, offsets=problem.offsets.new_tensor(offsets))
    expectation = ProductExpectation(problem)

    def check(name):
        out = destination(problem)
        if out.is_cpu:
            with pytest.raises(ValueError, match="offsets"):
                corrupt.run(backend=name, out=out)
            return None if (bits(out) == -1).all() else "a refused call wrote to out"
        corrupt.run(backend=name, out=out.fill_(7))
        if not guards_intact(out):
            return "wrote outside of out"
        marked = out.isnan() if out.is_floating_point() else out == 2**31 - 1
        if not marked[lost.start : lost.stop].all():
            return f"not all of the rows in {lost} are marked"
        out[lost.start : lost.stop] = problem.run(backend=name)[lost.start : lost.stop]
        return expectation.fault(out)

    each_operator(problem.operators(), corrupt, check)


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
