"""Graphs, streams, threads, memory and the default choice of operator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cases import BF16, FP16, TUNED_DIMS, assign, build, label, normal, ramp, sized, spec_of
from harness import each_operator, record, rows_fault, side_streams

import tilewright as tw
from tilewright.testing import Expectation, Problem, Spec
from tilewright.testing.memory import bits, poisoned_allocations

MIXED = [(1, 2000), (4, 300), (140, 400)]


def test_a_replay_reads_new_inputs(device, kind):
    """A launch on any stream but the capturing one, or a host sync, fails this."""
    problem = build(kind, MIXED, Spec(device=device, kv_heads=1), causal=True)

    def check(name):
        replay = record(lambda: problem.run(backend=name, return_lse=True), device)
        replay()
        problem.q.neg_()
        return Expectation(problem).fault(*replay())

    each_operator(problem.operators(), problem, check)


def test_a_graph_captured_at_length_one_replays_at_others(device, ragged_kind):
    problem = ramp(ragged_kind, [(1, 5), (1, 17), (1, 300), (1, 0)], device)
    lengths = problem.indices[1]
    real = lengths.clone()

    def check(name):
        lengths.copy_(torch.arange(5) if ragged_kind == "packed" else torch.ones(4))
        replay = record(lambda: problem.run(backend=name), device)
        lengths.copy_(real)
        return rows_fault(replay(), [2, 8, 149.5, 0])

    each_operator(problem.operators(), problem, check)


def test_one_graph_serves_any_mix_of_rows(device, ragged_kind):
    longest = sized(device, cpu=1000, gpu=30_000)
    problem = build(ragged_kind, [(100, longest)] * 3, Spec(device=device, kv_heads=1), causal=True)
    steps = [
        ([1, 1, 1], [1, 1, 1]),
        ([1, 1, 0], [longest, 77, 0]),
        ([295, 1, 4], [400, longest, 900]),
        ([0, 0, 0], [0, 0, 0]),
        ([0, 0, 130], [5, 5, 130]),
    ]

    def load(q_lens, kv_lens):
        problem.indices[0][1:] = torch.tensor(q_lens).cumsum(0)
        keys = torch.tensor(kv_lens)
        problem.indices[1][-3:] = keys.cumsum(0) if ragged_kind == "packed" else keys

    expectations = []
    for step in steps:
        load(*step)
        expectations.append(Expectation(problem))

    def check(name):
        load(*steps[0])
        replay = record(lambda: problem.run(backend=name, return_lse=True), device)
        for step, expectation in zip(steps, expectations, strict=True):
            load(*step)
            if fault := expectation.fault(*replay()):
                return f"replayed at {step}: {fault}"
        return None

    each_operator(problem.operators(), problem, check)


def test_two_streams_share_no_scratch(device, kind):
    problems = [build(kind, [(1, 4096)], Spec(device=device, kv_heads=1)) for _ in range(2)]
    for value, problem in enumerate(problems, 1):
        assign(problem, "v", float(value))

    def check(name):
        module, streams = side_streams(device, 2)
        outs = [[], []]
        for _ in range(sized(device, cpu=3, gpu=1000)):
            for stream, problem, own in zip(streams, problems, outs, strict=True):
                with module.stream(stream):
                    own.append(problem.run(backend=name))
        module.synchronize()
        wrong = [int((torch.stack(own) != value).sum()) for value, own in enumerate(outs, 1)]
        return f"{wrong} elements are wrong on the two streams" if any(wrong) else None

    each_operator(problems[0].operators(), problems[0], check)


def test_lengths_written_late_by_the_previous_kernel(device, ragged_kind):
    problem = build(ragged_kind, MIXED, Spec(device=device, kv_heads=1), causal=True)
    expectation = Expectation(problem)
    starts = problem.indices[0]
    terms = starts.new_zeros(len(starts), sized(device, cpu=16, gpu=1 << 22))
    terms[:, -1] = starts

    def check(name):
        def step():
            starts.zero_()
            torch.sum(terms, dim=1, dtype=starts.dtype, out=starts)
            return problem.run(backend=name, out=out)

        out = torch.full_like(problem.q, torch.nan)
        return expectation.fault(step()) or expectation.fault(record(step, device)())

    each_operator(problem.operators(), problem, check)


def test_a_call_waits_for_the_call_that_feeds_it(device, kind):
    lengths = [(1, 3000), (sized(device, cpu=70, gpu=600), 1000)]
    problem = build(kind, lengths, Spec(device=device, kv_heads=2, dim=64, deviation=2))

    def check(name):
        def chain(wait):
            source = problem.q
            for out in outs.fill_(torch.nan):
                source = replace(problem, q=source).run(backend=name, out=out)
                wait()
            return source

        outs = problem.q.new_empty(4, *problem.q.shape)
        wanted = chain(torch.get_device_module(device).synchronize).clone()
        got = record(lambda: chain(lambda: None), device)()
        return None if torch.equal(got, wanted) else "back-to-back calls give another result"

    each_operator(problem.operators(), problem, check)


def test_the_same_bits_beside_a_busy_stream(device, kind):
    batch, runs, size = sized(
        device, cpu=(2, 3, 64), gpu=(60, 1000 if kind == "dense" else 200, 2048)
    )
    problem = build(kind, [(257, 257)] * batch, Spec(device=device, dim=64), causal=True)
    busywork = normal((size, size), device, BF16)

    def check(name):
        first = bits(problem.run(backend=name))
        differences = torch.zeros((), dtype=torch.int64, device=device)
        module, (busy,) = side_streams(device, 1)
        for run in range(runs):
            if run % 4 == 0:
                with module.stream(busy):
                    busywork @ busywork
            differences += (bits(problem.run(backend=name)) != first).any()
        module.synchronize()
        return f"{int(differences)} of {runs} runs differ" if differences else None

    each_operator(problem.operators(), problem, check)


def test_threads_that_call_at_once(device, kind):
    problems = [
        build(kind, MIXED, Spec(device=device, kv_heads=1, dim=dim, heads=2), causal=True)
        for dim in (32, 64, 72, 128)
    ]
    module, streams = side_streams(device, len(problems))

    def work(problem, stream):
        with module.stream(stream):
            return [problem.run() for _ in range(sized(device, cpu=3, gpu=100))]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems, streams))
    module.synchronize()
    for problem, outs in zip(problems, results, strict=True):
        assert Expectation(problem).fault(outs[0]) is None
        assert (torch.stack(outs) == outs[0]).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_on_another_device_than_the_current(kind):
    problem = build(kind, MIXED, Spec(device="cuda:1"))
    with torch.cuda.device(0):
        out = problem.run()
        assert torch.cuda.current_device() == 0
    assert Expectation(problem).fault(out) is None


def test_poisoned_allocations_hold_poison(device):
    with poisoned_allocations():
        fresh = [torch.empty(99, dtype=dtype, device=device) for dtype in (torch.uint8, BF16)]
    assert bits(fresh[0]).eq(-1).all()
    assert fresh[1].isnan().all()


def unwritten(kind, q_len, kv_len, device):
    """A problem whose values do not matter."""
    q, k = (torch.empty(length, 2, 64, dtype=BF16, device=device) for length in (q_len, kv_len))
    starts, ends = (torch.tensor([0, length], device=device) for length in (q_len, kv_len))
    if kind == "dense":
        return Problem(*(tensor.transpose(0, 1)[None] for tensor in (q, k, k)))
    if kind == "packed":
        return Problem(q, k, k, (starts, ends))
    cache, table = k.view(-1, 16, 2, 64), torch.arange(kv_len // 16, device=device)[None]
    return Problem(q, cache, cache, (starts, ends[1:], table))


@pytest.mark.parametrize("lengths", [(1, 1 << 20), (1 << 17, 1 << 17)], ids=label)
def test_workspace_stays_small_however_long_the_sequences(device, kind, lengths):
    problem = unwritten(kind, *lengths, device)
    choices = tw.supported_operators(
        problem.call, problem.q, problem.k, problem.v, *problem.indices
    )
    assert choices
    assert [choice.name for choice in choices if choice.workspace_bytes > 64 << 20] == []


@pytest.mark.gpu
def test_a_call_allocates_only_its_output_and_its_workspace(kind):
    problem = unwritten(kind, 1 << 15, 1 << 15, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = problem.run()
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + (65 << 20)
    assert torch.cuda.memory_allocated() - before <= out.nbytes + (1 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
def test_hopper_takes_aligned_16_bit_problems_by_default(kind, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    slopes = torch.ones(4, device="cuda")
    options = [{"causal": True}, {"window": (9, 9)}, {"softcap": 9.0}, {"sinks": slopes}]
    options += [{"alibi_slopes": slopes}, {"batch_invariant": True}]
    if kind == "dense":
        options.append({"mask": torch.ones(140, 400, dtype=torch.bool, device="cuda")})
    cases = [(dims, "contiguous", {}) for dims in [*TUNED_DIMS, (8, 8), (72, 72), (200, 200)]]
    cases += [((512, 512), "contiguous", {}), ((576, 512), "contiguous", {})]
    cases += [((128, 128), "transposed", option) for option in options]
    others = []
    for dims, layout, option in cases:
        spec = spec_of("cuda", dims, kv_heads=2, dtype=dtype, layouts=(layout,) * 3)
        name = build(kind, MIXED, spec, **option).operators()[0]
        if not name.startswith("hopper."):
            others.append(f"{label(dims)} {' '.join(option)}: {name}")
    assert not others, "; ".join(others)
