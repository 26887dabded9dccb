"""One run of `tilewright bench step`."""

import argparse
import gc
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

import torch
from rich.console import Console

from tilewright._measuring.device import default_device, device_name, is_lost
from tilewright.bench.ceilings import Ceilings, measure_ceilings
from tilewright.bench.outputs import JsonFile
from tilewright.bench.report import figure
from tilewright.bench.runner import QUICK_METHOD, Method

try:
    from tilewright.bench.step import measure, plan, report
    from tilewright.bench.step.measure import GenerateRow, Settings, StepRow
    from tilewright.bench.step.models import Model, build
except ImportError as error:
    raise ValueError(f"the step suite needs transformers 5.17 or later: {error}") from error

_METHOD = Method(window_ms=350, memory_window_ms=100, rounds=4)
_LEAST_POSITIONS = 8192


def _method(args: argparse.Namespace) -> Method:
    usual = QUICK_METHOD if args.quick else _METHOD
    windows = (args.window or usual.window_ms, args.window or usual.memory_window_ms)
    return Method(*windows, args.rounds or usual.rounds)


def _ceilings(device: torch.device, method: Method, console: Console) -> Ceilings | None:
    try:
        ceilings = measure_ceilings(device, method.window_ms)
    except RuntimeError as error:
        console.print(f"There are no floors, as the ceilings FAILED: {measure.describe(error)}")
        return None
    console.print(
        f"Measured ceilings: {figure(ceilings.matmul_tflops)} TFLOP/s in torch's sustained"
        f" {ceilings.matmul_dtype} matmul, {figure(ceilings.read_gbps)} GB/s in a plain read"
    )
    return ceilings


def _measure(
    rows: Sequence[StepRow | GenerateRow], model: Model, device: torch.device, settings: Settings
) -> Iterator[StepRow | GenerateRow]:
    """Fills in one model's rows, and yields each as it ends."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    longest = max([_LEAST_POSITIONS, *(row.work.keys for row in rows if isinstance(row, StepRow))])
    stock = fast = None
    for row in rows:
        with row.attempt("step" if isinstance(row, StepRow) else "generate"):
            if stock is None:
                gc.collect()  # The last model may be held by a cycle.
                stock = build(model, dtype, device, longest)
            if isinstance(row, StepRow):
                fast = measure.accelerated_copy(stock) if fast is None else fast
                measure.measure_step(row, model, stock, fast, settings)
            else:
                measure.measure_generate(row, stock, settings)
        yield row


def run(args: argparse.Namespace) -> int:
    device = torch.device("cpu") if args.cpu else default_device()
    rows, models = plan.choose_rows(args, device), plan.choose_models(args, device)
    output = JsonFile(args.json) if args.json else None
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    on_gpu, method = device.type == "cuda", _method(args)
    how = "in bf16, under a CUDA graph" if on_gpu else "tiny models in fp32"
    context = plan.CONTEXT[device.type]
    console.print(f"step on {device_name(device)}: {how}, with {context} tokens of context")
    ceilings = None
    if any(isinstance(row, StepRow) for row in rows):
        ceilings = _ceilings(device, method, console)
    profile = on_gpu and "profile" not in args.skip
    settings = Settings(method, ceilings, "peer" not in args.skip, profile)
    head = {
        "suite": "step",
        "device": device_name(device),
        "ceilings": ceilings and asdict(ceilings),
        "method": asdict(method),
        "layers": {name: model.layers for name, model in models.items()},
    }

    done: list[StepRow | GenerateRow] = []
    try:  # A run that is cut short still shows, and saves, what it has measured.
        for (name, _), group in groupby(rows, key=lambda row: (row.model, type(row))):
            for row in _measure(list(group), models[name], device, settings):
                done.append(row)
                if output:
                    output.dump({**head, "rows": [asdict(each) for each in done]})
                if is_lost(device):
                    console.print("The device is lost to this process, so no later row has run.")
                    return 1
    finally:
        report.show(done, console)
        if output:
            output.close(len(done) == len(rows) and any(row.is_measured for row in done))
    return int(any(row.errors for row in done))
