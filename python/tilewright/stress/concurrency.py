"""The checks for races: a call must give the same bits, whatever runs beside it."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tilewright.stress import attention_cases, product_cases
from tilewright.stress.dice import BF16, E4M3, FP32, Dice
from tilewright.stress.session import Session
from tilewright.testing import (
    Operands,
    Spec,
    dense_problem,
    expert_layer,
    gemm_problem,
    grouped_problem,
    packed_problem,
    paged_problem,
)
from tilewright.testing.memory import bits
from tilewright.testing.trials import Trial, attention_trial, product_trial

_REPEATS_A_THREADED_CALL = 10


def _workloads(session: Session) -> list[Trial]:
    """On a GPU, each has several tiles for every SM, or sums that are long enough to be split."""
    dice = Dice(f"workloads {session.seed}", session.device)
    batch, long = dice.sized(cpu=(1, 256), gpu=(60, 4096))
    heads = Spec(device=session.device, kv_heads=2, seed=session.seed)
    plain = Operands(device=session.device, seed=session.seed)
    fp8 = replace(plain, dtype=E4M3, scales=("block", "block"))
    mixed = ([1, 130, 4], [long, 300, 40])
    attention = [
        dense_problem(batch, 257, 257, heads, causal=True),
        dense_problem(batch, 130, 257, replace(heads, dim=64)),
        dense_problem(1, 70, 257, replace(heads, dtype=FP32)),
        packed_problem(*mixed, replace(heads, dim=64), causal=True),
        paged_problem(*mixed, heads),
        paged_problem(*mixed, heads, cache_dtype=E4M3, page_size=1),
        paged_problem([1, 1], [long, 9], replace(heads, dim=576, value_dim=512), pool="latent"),
    ]
    # An output of 16 bits would hide the order of a sum, but has its own way out of a kernel.
    products = [
        gemm_problem(long, long // 2, 256, plain),
        gemm_problem(16, 256, 4 * long, plain, out_dtype=FP32),
        gemm_problem(70, 136, long + 1, plain, out_dtype=FP32),
        gemm_problem(300, 384, long, fp8, out_dtype=FP32),
        gemm_problem(70, 136, long, replace(plain, dtype=FP32)),
        gemm_problem(70, 136, long, replace(plain, dtype=torch.int8)),
        grouped_problem([3, 0, 140, 17], 136, long, plain, padding=9, out_dtype=FP32),
    ]
    layers = [
        expert_layer(40, 6, 3, long // 4, 128, operands)
        for operands in (plain, replace(plain, b_dtype=E4M3, scales=(None, "block")))
    ]
    helpers = (attention_cases.merge, attention_cases.cache_write, product_cases.quantize)
    return [
        *map(attention_trial, attention),
        *map(product_trial, products),
        *map(product_trial, layers),
        *(draw(dice) for draw in helpers),
    ]


def _repeat(
    trial: Trial, backend: str | None, times: int, between: Callable[[], None] = lambda: None
) -> str | None:
    """Waits for the device only at the end, so that calls follow each other closely."""
    first = [result.clone() for result in trial.run(backend, trial.new_outputs())]
    differences: list[Tensor] = []
    for _ in range(times):
        between()
        results = zip(trial.run(backend, trial.new_outputs()), first, strict=True)
        differences += [(bits(result) != bits(wanted)).any() for result, wanted in results]
    if different := int(torch.stack(differences).view(times, -1).any(dim=1).sum()):
        return f"{different} of {times} repeats differ from the first run"
    return trial.judge(*first)


def repeats(session: Session) -> str:
    module = torch.get_device_module(session.device)
    # On an H100 this GEMM outlasts the host's work for one repeat, so its stream is never idle.
    side = 3072 if session.device.type == "cuda" else 16
    busy, busywork = module.Stream(), torch.ones(side, side, dtype=BF16, device=session.device)

    def keep_busy() -> None:
        with module.stream(busy):
            busywork @ busywork

    families, series = set(), 0
    for trial in _workloads(session):
        # Operators whose names differ only in their numbers share their code.
        fastest: dict[str, str] = {}
        for name in session.survivors(trial.operators()):
            stands_alone = session.every_operator or name in session.never_run
            fastest.setdefault(name if stands_alone else re.sub(r"\d+", "", name), name)
        for family, name in fastest.items():
            step = partial(_repeat, trial, name, session.repeats, keep_busy)
            session.attempt(f"{name} with --only repeats: {trial}", step, name)
            families.add(family)
            series += 1
    return f"{series} series of {session.repeats:,}, on {len(families)} kernel families"


def threads(session: Session) -> str:
    module, trials = torch.get_device_module(session.device), _workloads(session)
    times = -(-session.repeats // _REPEATS_A_THREADED_CALL)

    def work(trial: Trial) -> str | None:
        with module.stream(module.Stream()):
            fault = _repeat(trial, None, times)
            return fault and f"{trial}: {fault}"

    def all_at_once() -> str | None:
        module.synchronize()
        with ThreadPoolExecutor(len(trials)) as pool:
            return "\n  ".join(filter(None, pool.map(work, trials))) or None

    session.attempt("--only threads", all_at_once)
    return f"{len(trials)} threads and streams, with {times:,} repeats each"
