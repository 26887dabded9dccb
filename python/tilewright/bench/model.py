"""`tilewright bench model`: whole models on our kernels, beside transformers' defaults."""

import argparse
import statistics
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from tilewright._measuring.device import default_device, device_name
from tilewright.bench.outputs import JsonFile

try:
    from tilewright.bench.generation import DECODE_STEPS, Batch, Generation, build, peak_bytes
    from tilewright.integrations.transformers import register
except ImportError as error:
    raise ValueError(f"the model suite needs transformers 5.17 or later: {error}") from error

BATCHES = {
    "cuda": (
        Batch("llama-1x8k", "llama", (8192,)),
        Batch("llama-8x512", "llama", (512,) * 8),
        Batch("llama-padded-4x8k", "llama", (8192, 6144, 4096, 2048)),
        Batch("qwen3-moe-1x4k", "qwen3_moe", (4096,)),
        Batch("qwen3-moe-16x512", "qwen3_moe", (512,) * 16),
    ),
    "cpu": (
        Batch("llama-1x512", "llama", (512,)),
        Batch("llama-padded-4x512", "llama", (512, 384, 256, 128)),
        Batch("qwen3-moe-1x256", "qwen3_moe", (256,)),
    ),
}
_LAYERS = {"cuda": 8, "cpu": 2}
_OTHER_SUITES_FLAGS = ("peers", "backend", "shape", "shapes", "window", "plot")
# Rounding alone sends some tokens to other experts. Unrelated logits differ by about 1.4.
_MOST_DIFFERENCE = 0.5


@dataclass
class Figures:
    attention: str
    experts: str
    prefill_tokens_per_second: float = 0.0
    decode_tokens_per_second: float = 0.0
    peak_bytes: int = 0  # With the weights.


@dataclass
class Row:
    name: str
    prompt_lengths: tuple[int, ...]
    tilewright: Figures | None = None
    transformers: Figures | None = None
    logits_difference: float | None = None  # The first token's, in relative L2.
    error: str | None = None


def _measure(model: Any, defaults: tuple[str, str], batch: Batch, rounds: int) -> Row:
    prompts = batch.prompts(model.config.vocab_size, model.device)
    ours, theirs = Figures("tilewright", "tilewright"), Figures(*defaults)

    def generate(contender: Figures) -> Generation:
        model.set_attn_implementation(contender.attention)
        model.set_experts_implementation(contender.experts)
        return Generation(model, prompts)

    # This pass also lets each library plan for every length that it will meet.
    found, wanted = generate(ours).first_logits, generate(theirs).first_logits
    difference = float((found - wanted).norm() / wanted.norm())
    if not difference <= _MOST_DIFFERENCE:
        raise ArithmeticError(f"the logits differ from transformers' by {difference:.0%}")

    turns: list[tuple[Figures, list[tuple[float, float]]]] = [(ours, []), (theirs, [])]
    for _ in range(rounds):
        for contender, seconds in turns:
            generation = generate(contender)
            seconds.append((generation.prefill_seconds, generation.decode_seconds))
        turns.reverse()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for contender, seconds in turns:
        prefill, decode = map(statistics.median, zip(*seconds, strict=True))
        contender.prefill_tokens_per_second = sum(batch.lengths) / prefill
        contender.decode_tokens_per_second = len(batch.lengths) * DECODE_STEPS / decode
        contender.peak_bytes = weights + peak_bytes(partial(generate, contender), model.device)
    return Row(batch.name, batch.lengths, ours, theirs, difference)


def _show(rows: list[Row], console: Console) -> None:
    table = Table("Batch", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Prefill tokens/s", "Decode tokens/s", "Peak MiB"):
        for heading in (title, "default", "ratio"):
            table.add_column(heading, justify="right")
    for row in rows:
        if row.tilewright and row.transformers:
            ours, theirs = (
                (f.prefill_tokens_per_second, f.decode_tokens_per_second, f.peak_bytes / 2**20)
                for f in (row.tilewright, row.transformers)
            )
            cells = [
                (f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.2f}x")
                for a, b in zip(ours, theirs, strict=True)
            ]
            table.add_row(row.name, *(cell for trio in cells for cell in trio))
    console.print(table)
    for row in rows:
        if row.error:
            console.print(f"{row.name} failed: {row.error}")


def _choose(args: argparse.Namespace, device: torch.device) -> list[Batch]:
    for flag in _OTHER_SUITES_FLAGS:
        if getattr(args, flag):
            raise ValueError(f"--{flag} does not apply to the model suite")
    names = [batch.name for batch in BATCHES[device.type]]
    for pattern in args.only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"--only {pattern!r} matches none of {', '.join(names)}")
    patterns = args.only or ["*"]
    return [b for b in BATCHES[device.type] if any(fnmatchcase(b.name, p) for p in patterns)]


def run(args: argparse.Namespace) -> int:
    device = torch.device("cpu") if args.cpu else default_device()
    batches, layers = _choose(args, device), args.layers or _LAYERS[device.type]
    rounds = args.rounds or (2 if args.quick else 4)
    output = JsonFile(args.json) if args.json else None
    register()
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    shapes = "in fp32, at an eighth of their widths" if device.type == "cpu" else "in bf16"
    console.print(
        f"{device_name(device)}: Llama-3-8B and Qwen3-30B-A3B {shapes}. Layers: {layers}."
    )

    rows: list[Row] = []
    head = {"suite": "model", "device": device_name(device), "layers": layers}
    try:  # A run that is cut short still shows, and saves, what it has measured.
        for family, group in groupby(batches, key=lambda batch: batch.family):
            model = None  # Frees the last one.
            for batch in group:
                try:
                    if model is None:
                        model = build(family, layers, device)
                        config = model.config
                        defaults = (config._attn_implementation, config._experts_implementation)
                    rows.append(_measure(model, defaults, batch, rounds))
                except Exception as error:
                    message = f"{type(error).__name__}: {error}"
                    rows.append(Row(batch.name, batch.lengths, error=message))
                if output:
                    output.dump({**head, "rows": [asdict(row) for row in rows]})
    finally:
        _show(rows, console)
        if output:
            output.close(len(rows) == len(batches) and not all(row.error for row in rows))
    return int(any(row.error for row in rows))
