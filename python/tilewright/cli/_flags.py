"""Flags that several commands share."""

import argparse

from tilewright._measuring.isolation import TIME_LIMIT

_DAY = 24 * 3600


def seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _DAY:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_DAY}, not {text}")
    return int(text)


def add_time_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-limit",
        type=seconds,
        metavar="S",
        help="run kernels in a worker, kill one that takes longer, and go on"
        f" (default: {TIME_LIMIT} on a card with operators that have never run; otherwise none)",
    )
