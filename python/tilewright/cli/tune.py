"""`tilewright tune`: finds the fastest kernel for each of a user's sizes. See docs/tune.md.

The flags with underscores and single dashes are those of ROCm Triton's tune_gemm. As there, a size
of 0 and an empty name or list stand for a flag that is not given.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tilewright._measuring.isolation import TIME_LIMIT
from tilewright._tuning.entries import whole_number
from tilewright._type_names import type_named, weights_named
from tilewright.cli._flags import seconds
from tilewright.tune import command
from tilewright.tune.tasks import Method

_MOST_WORKERS = 64


def _number(least: int = 1, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            if (number := whole_number(text.strip(), least)) > (most or number):
                raise ValueError(f"must be at most {most}")
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
        return number

    return read


def _numbers(least: int) -> Callable[[str], list[int]]:
    def read(text: str) -> list[int]:
        numbers = [_number(least)(word) for word in text.replace(",", " ").split()]
        if not len(set(numbers)) == len(numbers) <= _MOST_WORKERS:
            raise argparse.ArgumentTypeError(
                f"must be up to {_MOST_WORKERS} different numbers, parted by commas, not {text!r}"
            )
        return numbers

    return read


def _path(text: str) -> Path | None:
    return Path(text) if text else None


def _type(named: Callable[[str], str], word: str) -> str:
    try:
        named(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {word!r}") from None
    return word


def _add_sizes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sizes").add_argument
    switch = partial(add, action="store_true")
    for flag, meaning in (("-m", "rows of A"), ("-n", "columns of B"), ("-k", "columns of A")):
        add(flag, type=_number(0), help=meaning)
    switch("-col_a", help="A is column-major")
    switch("-col_b", help="B is column-major, as a linear layer's weight is")
    for operand in "abc":
        add(
            f"-dtype_{operand}",
            type=partial(_type, weights_named if operand == "b" else type_named),
            metavar="TYPE",
            help=f"{operand.upper()}'s type: fp16 (default), bf16, fp32, fp8, bf8, int8 or int32"
            + "; also int4, mxfp4 or nvfp4" * (operand == "b"),
        )
    switch("--block_scales", help="8-bit floats have a scale for every 128 values of K")
    add("--group_size", type=_number(-1), metavar="G", help="of int4, or of --block_scales (128)")
    add("--gemm_size_file", type=_path, metavar="FILE", help="a YAML list of sizes, or of results")
    add("--model", help="a transformers config.json, its folder, or a name on the Hugging Face Hub")
    tokens = ",".join(map(str, command.DEFAULT_TOKENS))
    add("--tokens", type=_numbers(1), metavar="A,B", help=f"in a step of --model ({tokens})")
    add("--tp", type=_number(), metavar="N", help="tensor-parallel ranks that share --model (1)")


def _add_work(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to do").add_argument
    switch = partial(add, action="store_true")
    add("--o", "-o", type=_path, metavar="FILE", help="where results go; an earlier run's resumes")
    switch("--benchmark", help="no search: time each stored winner, or the default, into a CSV")
    switch("--compare", help="check a plain call with each winner loaded")
    switch("--compare_wo_tuning", help="only check each stored winner, or the default")
    switch("--exhaustive", help="prune nothing, and time every kernel to the end")
    switch("--keep", help="keep every candidate's timing and estimate, in a CSV")
    switch("--time_breakdown", help="show where the time went")
    switch("--verbose", help="show every candidate")


def _add_method(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("timing").add_argument
    switch = partial(add, action="store_true")
    add("--iters", type=_number(most=10**9), metavar="N", help="the most timed launches (1000)")
    add("--final_ms", type=_number(most=60_000), metavar="MS", help="for each finalist (150)")
    switch("--no_warmup", help="skip the warm-up")
    add("--init_type", choices=("randn", "hpl", "trig_float", "zeros"), help="operands (randn)")
    add("--rotating_tensor", type=_number(0), metavar="MB", help="cycle through so many MB (0)")
    switch("--icache_flush", help="evict the instruction cache before each launch")
    switch("--bias_vector", help="add a bias with one value a row")
    parser.set_defaults(**vars(Method()))


def _add_devices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--ngpus", type=_number(0, _MOST_WORKERS), metavar="N", help="use GPUs 0 to N-1 (1)")
    add("--gpu_ids", type=_numbers(0), metavar="A,B", help="use these GPUs")
    add("--jobs", type=_number(), metavar="N", help="batches to deal (one for each size)")
    add("--num_threads", type=_number(), metavar="N", help="the most host threads in a worker")
    add(
        "--time_limit",
        type=seconds,
        default=TIME_LIMIT,
        metavar="S",
        help=f"after which an operator that has never run counts as hung ({TIME_LIMIT})",
    )
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for add_group in (_add_sizes, _add_work, _add_method, _add_devices):
        add_group(parser)


def run(args: argparse.Namespace) -> int:
    return command.run(args)
