"""`tilewright checkup`: tries everything on this machine, into one file. See docs/checkup.md."""

import argparse
from pathlib import Path

from tilewright._measuring.isolation import TIME_LIMIT
from tilewright.cli._flags import seconds

_PART_LIMIT = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = Path("tilewright-checkup.json")
    add("--json", type=Path, default=default, metavar="FILE", help=f"the report ({default})")
    add("--quick", action="store_true", help="few cases and rows, for a first look")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    limits = {"--time-limit": (TIME_LIMIT, "a kernel"), "--part-limit": (_PART_LIMIT, "a part")}
    for flag, (limit, what) in limits.items():
        text = f"after which {what} counts as hung ({limit})"
        add(flag, type=seconds, default=limit, metavar="S", help=text)


def run(args: argparse.Namespace) -> int:
    from tilewright import checkup

    return checkup.run(args)
