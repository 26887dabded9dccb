"""`tilewright stress`: tries to break the library on this machine. See docs/stress.md."""

import argparse
from collections.abc import Callable
from contextlib import closing

from tilewright._measuring.isolation import caller_for
from tilewright.cli._flags import add_time_limit
from tilewright.stress import CHECKS, CHECKS_ON_REQUEST

_ALL_CHECKS = (*CHECKS, *CHECKS_ON_REQUEST)
_CASES = {"cuda": 5000, "cpu": 200}
_REPEATS = {"cuda": 1000, "cpu": 10}


def _checks(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(_ALL_CHECKS):
        raise argparse.ArgumentTypeError(f"must be among {', '.join(_ALL_CHECKS)}, not {text!r}")
    return names


def _number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            message = f"must be a whole number from {least} to {most}, not {text}"
            raise argparse.ArgumentTypeError(message)
        return int(text)

    return read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", type=_checks, action="extend", metavar="A,B", help=f"of {', '.join(_ALL_CHECKS)}"
    )
    parser.add_argument("--seed", type=_number(0, 2**32), default=0, help="default: 0")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--cases", type=_number(1, 10**8), metavar="N", help="default: 5000; 200 on a CPU"
    )
    which.add_argument(
        "--case", type=_number(0, 10**8), metavar="N", help="this one alone, on every operator"
    )
    parser.add_argument(
        "--repeats", type=_number(1, 10**5), metavar="N", help="default: 1000; 10 on a CPU"
    )
    parser.add_argument(
        "--every-operator", action="store_true", help="run each case on all that support it"
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add_time_limit(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from tilewright._measuring.device import default_device, device_name, never_run_on
    from tilewright.stress import command
    from tilewright.stress.session import Session

    device = torch.device("cpu") if args.cpu else default_device()
    alone = args.case is not None
    session = Session(
        device,
        args.seed,
        cases=range(args.case, args.case + 1)
        if alone
        else range(args.cases or _CASES[device.type]),
        repeats=args.repeats or _REPEATS[device.type],
        every_operator=args.every_operator or alone,
        never_run=never_run_on(device),
    )
    print(f"Stress on {device_name(device)}, with seed {args.seed}", flush=True)
    names = dict.fromkeys(args.only or (["cases"] if alone else CHECKS))
    with closing(caller_for(args.time_limit, bool(session.never_run))) as caller:
        return command.run(names, session, caller)
