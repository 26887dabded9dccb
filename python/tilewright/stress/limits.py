"""The checks at the limits: jobs of ten times the usual size, and jobs that no memory can hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import tilewright as tw
from tilewright._measuring.device import free_bytes
from tilewright._measuring.timing import make_timer
from tilewright.stress.dice import BF16
from tilewright.stress.session import Session
from tilewright.testing import (
    ExpertLayer,
    Operands,
    Problem,
    Product,
    ProductExpectation,
    Sample,
    Spec,
    dense_problem,
    expert_layer,
    gemm_problem,
    grouped_problem,
    paged_problem,
)
from tilewright.testing.trials import Trial, attention_trial, product_trial

_GROWTH = 10
_MOST_SLOWING = 3 * _GROWTH  # The usual size may fit a cache. Quadratic time would give 100.
_FIXED_WORKSPACE = 64 << 20  # What split sums may take at any size.
_CPU_SHRINKS_BY = 32


@dataclass(frozen=True)
class _Job:
    unit: str
    size: int
    gigabytes: float  # With what building and checking it need.
    build: Callable[[int], Problem | Product | ExpertLayer]


def _jobs(device: torch.device) -> list[_Job]:
    heads, operands = Spec(device=device, heads=4, kv_heads=1), Operands(device=device)
    wide = replace(heads, heads=8, kv_heads=8)
    return [
        _Job("keys", 1_000_000, 8, lambda n: dense_problem(1, 16, n, heads, causal=True)),
        _Job("paged keys", 1_000_000, 8, lambda n: paged_problem([1], [n], heads)),
        _Job("requests", 10_000, 4, lambda n: paged_problem([1] * n, [200] * n, heads)),
        # On a GPU, the pool and the output of the next two have over 2^31 elements.
        _Job("pages", 200_000, 16, lambda n: paged_problem([1, 9], [500, 70], wide, pages=n)),
        _Job("rows", 600_000, 14, lambda n: gemm_problem(n, 4096, 64, operands)),
        _Job("groups", 10_000, 2, lambda n: grouped_problem([3, 17] * (n // 2), 64, 64, operands)),
        _Job("tokens", 100_000, 4, lambda n: expert_layer(n, 16, 4, 512, 256, operands)),
    ]


def _sampled(problem: Problem | Product | ExpertLayer) -> Trial:
    if isinstance(problem, Problem):
        return attention_trial(problem, sample=Sample.spread(problem, rows=4))
    last = problem.out_shape[0] - 1
    rows = [last * step // 63 for step in range(64)]
    return product_trial(problem, judge=ProductExpectation(problem, rows).fault)


def _size_fault(trial: Trial, session: Session) -> str | None:
    """That of the plain call. Operators that have never run are tried too, and report their own."""
    if fault := trial.fault():
        return fault
    for name in session.survivors(trial.operators()):
        if name in session.never_run:
            title = f"{name} with --only sizes: {trial}"
            session.attempt(title, partial(trial.fault, name), name)
    return None


def _growth_fault(job: _Job, size: int, session: Session) -> str | None:
    device, times, workspaces = session.device, [], []
    for count in (size // _GROWTH, size):
        problem = job.build(count)
        if fault := _size_fault(_sampled(problem), session):
            return f"with {count:,}: {fault}"
        workspaces.append(tw.workspace_size(problem.call, *problem.arguments, **problem.options))
        timer = make_timer([problem.run], device)
        times.append(min(timer(1) for _ in range(5)))
        del timer, problem
    slowing = times[1] / times[0]
    print(
        f"  {size:>9,} {job.unit:<11}{times[1]:>9,.0f} us ({slowing:4.1f}x), and"
        f" {workspaces[1] / 2**20:6.1f} MiB of workspace (from {workspaces[0] / 2**20:.1f})",
        flush=True,
    )
    if slowing > _MOST_SLOWING:
        return f"{_GROWTH} times the work takes {slowing:.0f} times as long"
    if workspaces[1] > _GROWTH * workspaces[0] + _FIXED_WORKSPACE:
        return "the workspace grows faster than the work"
    return None


def sizes(session: Session) -> str:
    device = session.device
    divisor = _CPU_SHRINKS_BY if device.type == "cpu" else 1
    jobs, done = _jobs(device), 0
    for job in jobs:
        size = job.size // divisor
        if job.gigabytes * 1e9 / divisor > free_bytes(device):
            print(f"  {size:>9,} {job.unit:<11}skipped: needs {job.gigabytes / divisor:.2g} GB")
            continue
        step = partial(_growth_fault, job, size, session)
        session.attempt(f"--only sizes: {size:,} {job.unit}", step)
        done += 1
    return f"{done} of {len(jobs)} jobs, each beside one a tenth of its size"


def memory(session: Session) -> str:
    device = session.device

    def huge(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    many, wide = 1 << 26, 1 << 22  # Their product is more than an address can count.
    q, k = huge(1 << 12, 1 << 12, many, 64), huge(1 << 12, 1, 1, 64)
    routing = huge(8, many, dtype=torch.int32), huge(8, many)
    calls: dict[str, Callable[[], object]] = {
        "attention's output": partial(tw.attention, q, k, k),
        "gemm's output": partial(tw.gemm, huge(many, 8), huge(8, many)),
        "moe's workspace": partial(
            tw.moe, huge(8, wide), huge(1, 2, wide), huge(1, wide, 1), *routing
        ),
    }
    after = product_trial(expert_layer(9, 4, 2, 128, 128, Operands(device=device)))

    def fault(call: Callable[[], object]) -> str | None:
        try:
            call()
        except RuntimeError as error:
            # On a CPU, torch's own error has no class of its own.
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate" not in str(error):
                raise
            return after.fault()
        return "the call raised nothing"

    for name, call in calls.items():
        session.attempt(f"--only memory: no room for {name}", partial(fault, call))
    return f"{len(calls)} calls that run out of memory, each followed by one that must work"
