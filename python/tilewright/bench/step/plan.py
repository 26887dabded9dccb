"""The rows that the flags ask for."""

import argparse
from fnmatch import fnmatchcase

import torch

from tilewright.bench.step.forward import Work
from tilewright.bench.step.measure import GenerateRow, StepRow
from tilewright.bench.step.models import MODELS, Model

CONTEXT = {"cuda": 1024, "cpu": 64}
NEW_TOKENS = 64
# Each model's numbers of requests, and its prefills in contexts.
_USUAL = {"llama-8b": ([1, 32], [4]), "llama-1b": ([1, 32], []), "qwen3-30b": ([1], [])}
_OTHER_SUITES_FLAGS = ("peers", "backend", "shape", "shapes", "plot")


def choose_models(args: argparse.Namespace, device: torch.device) -> dict[str, Model]:
    chosen = {}
    for name in args.models or _USUAL:
        if name not in MODELS:
            raise ValueError(f"--models must be among {', '.join(sorted(MODELS))}, not {name!r}")
        model = MODELS[name].shrunk() if device.type == "cpu" else MODELS[name]
        chosen[name] = model._replace(layers=args.layers or model.layers)
    return chosen


def choose_rows(args: argparse.Namespace, device: torch.device) -> list[StepRow | GenerateRow]:
    """Every model's steps come before any `generate`."""
    for flag in _OTHER_SUITES_FLAGS:
        if getattr(args, flag):
            raise ValueError(f"--{flag} does not apply to the step suite")
    context, models = CONTEXT[device.type], choose_models(args, device)
    rows: list[StepRow | GenerateRow] = []
    for model in models:
        requests, contexts = _USUAL.get(model, ([1, 32], []))
        prefills = [count * context for count in contexts]
        if args.requests or args.prefill:
            requests, prefills = args.requests, args.prefill
        for count in dict.fromkeys(requests):
            rows.append(StepRow(f"{model}-{count}", model, Work(count, context)))
        for tokens in dict.fromkeys(prefills):
            rows.append(StepRow(f"{model}-prefill-{tokens}", model, Work(1, tokens, prefill=True)))
    if "generate" not in args.skip:
        rows += [GenerateRow(f"{model}-generate", model, context, NEW_TOKENS) for model in models]

    names = [row.name for row in rows]
    for pattern in args.only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"--only {pattern!r} matches none of {', '.join(names)}")
    return [row for row in rows if any(fnmatchcase(row.name, p) for p in args.only or ["*"])]
