"""`tilewright bench`: checks results, then times them beside the peers. See docs/bench.md."""

import argparse
import unicodedata
from collections.abc import Callable
from pathlib import Path

from tilewright.bench import SUITES
from tilewright.cli._flags import add_time_limit

_ALL_SUITES = (*SUITES, "sweep", "model", "step")
_STEP_PARTS = ("peer", "generate", "profile")
_MOST_TOKENS = 1 << 17


def _names(text: str) -> list[str]:
    names = unicodedata.normalize("NFC", text).split(",")  # As the names of shapes are.
    return [name.strip() for name in names if name.strip()]


def milliseconds(text: str) -> float:
    if not 0 < (value := float(text)) <= 60_000:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 60000, not {text}")
    return value


def _count(text: str, most: int = 1000) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}, not {text}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(each.strip()) for each in text.split(",")]


def _lengths(text: str) -> list[int]:
    return [_count(each.strip(), _MOST_TOKENS) for each in text.split(",")]


def _step_parts(text: str) -> list[str]:
    if not set(parts := _names(text)) <= set(_STEP_PARTS):
        raise argparse.ArgumentTypeError(f"must be among {', '.join(_STEP_PARTS)}, not {text!r}")
    return parts


def _suite(text: str) -> str:
    if text not in _ALL_SUITES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_ALL_SUITES)}, not {text!r}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, text: str, parse: Callable[[str], object] = _names) -> None:
        parser.add_argument(flag, type=parse, action="extend", default=[], metavar="A,B", help=text)

    parser.add_argument(
        "suites",
        nargs="*",
        type=_suite,
        default=["attention"],
        metavar="SUITE",
        help=f"any of {', '.join(_ALL_SUITES)} (default: attention)",
    )
    add_list("--only", "run only these rows: names, patterns such as 'llama-*', or groups")
    add_list("--peers", "time only these peers, or 'none'")
    add_list("--backend", "force these back ends or operators; 'each' times every operator")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="KEY=VALUE,...",
        help="a shape of your own, such as heads=32,kv_heads=8,seq=4096,dim=128,causal=true",
    )
    parser.add_argument(
        "--shapes",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="shapes in YAML or JSON",
    )
    parser.add_argument(
        "--window",
        type=milliseconds,
        metavar="MS",
        help="length of one timing (default: 350; 40 for memory-bound rows; 100 on a CPU)",
    )
    parser.add_argument(
        "--rounds", type=_count, metavar="N", help="timings of each contender (default: 4)"
    )
    parser.add_argument(
        "--quick", action="store_true", help="two short timings each: a few percent less exact"
    )
    parser.add_argument(
        "--layers", type=_count, metavar="N", help="of each model, in the model and step suites"
    )
    add_list("--models", "of the step suite (default: llama-8b,llama-1b,qwen3-30b)")
    add_list("--requests", "in each decode step of the step suite", _counts)
    add_list("--prefill", "tokens in each prefill of the step suite", _lengths)
    add_list("--skip", f"parts of the step suite: {', '.join(_STEP_PARTS)}", _step_parts)
    parser.add_argument("--seed", type=int, metavar="N", help="of the sweep's shapes (default: 0)")
    parser.add_argument(
        "--count", type=_count, metavar="N", help="shapes in the sweep (default: 200; 20 on a CPU)"
    )
    parser.add_argument(
        "--full", action="store_true", help="the sweep times every combination, not a covering few"
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add_time_limit(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure to a file")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw a chart: .png, .svg or .pdf"
    )


def run(args: argparse.Namespace) -> int:
    args.suites = list(dict.fromkeys(args.suites))
    if "sweep" in args.suites and (len(args.suites) > 1 or args.shape or args.shapes):
        raise ValueError("the sweep runs by itself, and draws its own shapes")
    if "sweep" not in args.suites and (args.seed is not None or args.count):
        raise ValueError("--seed and --count apply only to the sweep")
    if args.full and ("sweep" not in args.suites or args.seed is not None or args.count):
        raise ValueError("--full applies only to the sweep, without --seed and --count")
    if args.time_limit and {"model", "step"} & set(args.suites):
        raise ValueError("--time-limit does not apply to the model and step suites")
    if args.suites == ["step"]:
        from tilewright.bench.step import command as step

        return step.run(args)
    if "step" in args.suites:
        raise ValueError("the step suite runs by itself")
    for flag in ("models", "requests", "prefill", "skip"):
        if getattr(args, flag):
            raise ValueError(f"--{flag} applies only to the step suite")
    if args.suites == ["model"]:
        from tilewright.bench import model

        return model.run(args)
    if "model" in args.suites:
        raise ValueError("the model suite runs by itself")
    if args.layers:
        raise ValueError("--layers applies only to the model and step suites")
    from tilewright.bench import command

    return command.run(args)
