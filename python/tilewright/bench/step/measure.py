"""Checks, times and traces a row. A part that fails is noted, and the others still run."""

import copy
import gc
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tilewright._measuring.timing import race
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.generation import peak_bytes
from tilewright.bench.runner import Method
from tilewright.bench.step.floors import counting_experts, floors
from tilewright.bench.step.forward import Forward, Work, now
from tilewright.bench.step.models import Model
from tilewright.bench.step.shares import Share
from tilewright.bench.step.tracing import trace
from tilewright.integrations import transformers as integration

OURS, PEER = "tilewright", "transformers"


@dataclass
class Row:
    name: str
    model: str
    errors: dict[str, str] = field(default_factory=dict, kw_only=True)  # By what failed.

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors[part] = describe(error)


@dataclass
class StepRow(Row):
    """Times are by contender."""

    work: Work
    logits_difference: float | None = None  # The worst request's, in relative L2.
    microseconds: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    experts_chosen: list[int] = field(default_factory=list)  # In each layer.
    floors: dict[str, float] = field(default_factory=dict)  # Microseconds, by part.
    shares: list[Share] = field(default_factory=list)

    @property
    def is_measured(self) -> bool:
        return OURS in self.microseconds


@dataclass
class GenerateRow(Row):
    """Figures are by contender."""

    prompt_tokens: int
    new_tokens: int
    tokens_per_second: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def is_measured(self) -> bool:
        return OURS in self.tokens_per_second


@dataclass(frozen=True)
class Settings:
    method: Method
    ceilings: Ceilings | None
    peer: bool
    profile: bool


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def accelerated_copy(stock: Any) -> Any:
    model = copy.deepcopy(stock)
    integration.accelerate(model)
    return model


def _most_difference(model: Model, dtype: torch.dtype) -> float:
    """Unrelated logits differ by about 1.4. Rounding alone sends some tokens to other experts."""
    return 1e-3 if dtype == torch.float32 else 0.5 if model.sizes.experts else 0.15


def measure_step(row: StepRow, model: Model, stock: Any, fast: Any, settings: Settings) -> None:
    work, method = row.work, settings.method
    ours, peer = Forward(fast, work), None
    ours.capture()
    with row.attempt("check"):
        peer = Forward(stock, work)
        with counting_experts(stock) as row.experts_chosen:
            wanted = peer.first_logits()
        if settings.ceilings:
            itemsize = stock.dtype.itemsize
            row.floors = floors(model, work, row.experts_chosen, itemsize, settings.ceilings)
        differences = (ours.first_logits() - wanted).norm(dim=1) / wanted.norm(dim=1)
        row.logits_difference = difference = float(differences.max())
        if not difference <= _most_difference(model, stock.dtype):
            raise ArithmeticError(f"the logits differ from transformers' by {difference:.1%}")

    timers = {OURS: ours.time}
    if peer and settings.peer:
        with row.attempt("peer"):
            peer.capture()
            timers[PEER] = peer.time
    window = method.window_ms if work.prefill else method.memory_window_ms
    rounds = race(list(timers.values()), 1, window, method.rounds)
    row.rounds = dict(zip(timers, rounds, strict=True))
    row.microseconds = {name: statistics.mean(times) for name, times in row.rounds.items()}
    if settings.profile:
        with row.attempt("profile"):
            row.shares = trace(ours, replays=3 if work.prefill else 9)


def measure_generate(row: GenerateRow, stock: Any, settings: Settings) -> None:
    device, generator = stock.device, torch.Generator().manual_seed(0)
    prompt = torch.randint(stock.config.vocab_size, (1, row.prompt_tokens), generator=generator)
    prompt = prompt.to(device)
    models: dict[str, Any] = {}

    def seconds(model: Any) -> float:
        start = now(device)
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, max_new_tokens=row.new_tokens, do_sample=False)
        return now(device) - start

    def load_and_generate(name: str) -> None:
        models[name] = accelerated_copy(stock) if name == OURS else copy.deepcopy(stock)
        seconds(models[name])

    for name in (OURS, PEER) if settings.peer else (OURS,):
        with row.attempt("generate" if name == OURS else "peer"):
            # The first call also captures graphs, and plans for each length that it meets.
            row.peak_bytes[name] = peak_bytes(partial(load_and_generate, name), device)
            times = [seconds(models[name]) for _ in range(max(settings.method.rounds // 2, 1))]
            row.tokens_per_second[name] = row.new_tokens / statistics.mean(times)
        models.clear()
        gc.collect()  # Memory that is freed during the next peak would hide some of it.
