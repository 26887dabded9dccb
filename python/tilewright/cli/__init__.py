"""The `tilewright` command.

Each subcommand is a module here, with `add_arguments(parser)` and `run(args) -> int`. Only the one
that is named gets imported, which keeps `--help` and `--version` quick.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from tilewright import __version__

COMMANDS = {
    "info": "show the devices, their back ends and the build",
    "selftest": "check QK, softmax and PV one by one, on each device",
    "stress": "check random cases, races, corrupt indices and large sizes",
    "bench": "check results, then time them beside the peers",
    "checkup": "run selftest, stress and bench, and write one report to send back",
    "paged": "verify and time one paged attention problem",
    "tune": "find the fastest kernel for your sizes",
    "judge": "check and score a kernel submission",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tilewright", description="Kernels for LLM inference.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that it cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = module.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would otherwise complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"tilewright {words[0]}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
