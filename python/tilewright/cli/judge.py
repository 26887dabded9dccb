"""Grade attention kernels: a static check, correctness, then speed against the vendor's kernel.

Whatever happens, standard output gets one JSON line for each file, and nothing else.
"""

import argparse
import contextlib
import io
import json
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from tilewright.judge import report, rules
from tilewright.judge.errors import JudgeError
from tilewright.judge.results import Result
from tilewright.judge.suite import load_suite

if TYPE_CHECKING:
    from tilewright.judge.grading import Judge

log = logging.getLogger("tilewright.judge")

_MOST_SOURCE_BYTES = 4 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a submission; several make a leaderboard")
    add("--suite", default="contest", help="contest (the default), small, or a YAML file")
    add("--device", help="cuda, cuda:N or cpu (default: the GPU if there is one)")
    add("--allow", action="append", default=[], metavar="MODULE", help="lift a library's ban")
    add("--skip-perf", action="store_true", help="grade correctness only")
    add("--score-file", default="score.txt", metavar="PATH", help="default: %(default)s")
    add("--log-file", default="judge.log", metavar="PATH", help="default: %(default)s")
    add("--output-json", metavar="PATH", help="write every detail here")
    add(
        "--time-limit",
        type=_positive_number,
        metavar="SECONDS",
        help="how long a submission may run in all (default: 600; 90 in the small suite)",
    )
    add(
        "--memory-limit",
        type=_positive_number,
        default=16.0,
        metavar="GIB",
        help="memory that a submission may hold (default: %(default)g)",
    )


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a file is missing or the judge failed, and 0 for any grade."""
    try:
        _refuse_overwrites(args)
        _write_files(args, [Result(path) for path in args.files])  # No stale score outlives a kill.
        with _logging_to(args.log_file):
            results = _grade_all(args)
        _write_files(args, results)
    except (JudgeError, OSError) as error:
        results = [_crashed(path, error) for path in args.files]
    for result in results:
        named = {"submission": result.path} if len(results) > 1 else {}
        print(json.dumps(report.verdict(result) | named))
    troubles = [result.error for result in results if result.missing or result.judge_crashed]
    for trouble in dict.fromkeys(troubles):
        print(f"tilewright judge: error: {trouble}", file=sys.stderr)
    if len(results) > 1:
        sys.stdout.flush()
        print(_leaderboard(results), file=sys.stderr)
    return 1 if troubles else 0


def _grade_all(args: argparse.Namespace) -> list[Result]:
    # All are read first, so that no entry can change one that comes after it.
    sources = [_read(path) for path in args.files]
    allowed = _allowed_libraries(args.allow)
    results = []
    with contextlib.ExitStack() as stack:
        judge = None
        for path, source in zip(args.files, sources, strict=True):
            log.info("Grading %s", path)
            try:
                if isinstance(source, Result):
                    result = source
                else:
                    judge = judge or stack.enter_context(contextlib.closing(_open_judge(args)))
                    result = judge.grade(path, source, allowed)
            except Exception as error:
                log.debug("The judge crashed", exc_info=True)
                result = _crashed(path, error)
            log.info("\n%s", report.summary(result))
            results.append(result)
    if len(results) > 1:
        log.debug("\n%s", _leaderboard(results))
    return results


def _open_judge(args: argparse.Namespace) -> "Judge":
    # Imported here, because torch takes seconds that --help should not.
    from tilewright.judge.devices import open_device
    from tilewright.judge.grading import Judge

    device = open_device(args.device)
    suite = load_suite(args.suite, device.where.type)
    suite = replace(
        suite,
        time_limit=args.time_limit or suite.time_limit,
        performance=() if args.skip_perf else suite.performance,
    )
    log.info("Suite %s on %s", suite.name, device.describe())
    return Judge(device, suite, int(args.memory_limit * 2**30))


def _read(path: str) -> bytes | Result:
    """A submission's source, or the result of having none to grade."""
    try:
        with Path(path).open("rb") as file:
            source = file.read(_MOST_SOURCE_BYTES + 1)
    except OSError as error:
        return Result(path, error=f"submission not found: {path}: {error.strerror}", missing=True)
    if len(source) > _MOST_SOURCE_BYTES:
        return Result(path, error=f"failed to load: larger than {_MOST_SOURCE_BYTES >> 20} MiB")
    return source


def _allowed_libraries(names: list[str]) -> frozenset[str]:
    allowed = frozenset(rules.ATTENTION_MODULES.get(name, name) for name in names)
    for name in sorted(allowed - rules.LIBRARIES):
        print(f"tilewright judge: --allow {name}: no such library is banned", file=sys.stderr)
    return allowed


def _crashed(path: str, error: Exception) -> Result:
    cause = str(error) if isinstance(error, JudgeError) else f"{type(error).__name__}: {error}"
    return Result(path, error=cause, judge_crashed=True)


def _refuse_overwrites(args: argparse.Namespace) -> None:
    taken = {Path(path).resolve(): "a submission" for path in args.files}
    if Path(args.suite).is_file():
        taken[Path(args.suite).resolve()] = "the suite"
    for name in ("score_file", "log_file", "output_json"):
        flag, given = f"--{name.replace('_', '-')}", getattr(args, name)
        if given is not None and not (path := Path(given).resolve()).is_char_device():
            if path in taken:
                raise JudgeError(f"{flag} {given} would overwrite {taken[path]}")
            taken[path] = flag


def _write_files(args: argparse.Namespace, results: list[Result]) -> None:
    document: object = report.details(results[0])
    scores = f"{results[0].grade}\n"
    if len(results) > 1:
        ranks = report.ranked(results)
        document = [report.details(result) | {"rank": rank} for rank, result in ranks]
        scores = "".join(f"{result.grade}\t{result.path}\n" for _, result in ranks)
    _writable(args.score_file).write_text(scores, "utf-8", "surrogateescape")
    if args.output_json is not None:
        _writable(args.output_json).write_text(json.dumps(document, indent=2) + "\n")


def _writable(name: str) -> Path:
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def _logging_to(name: str) -> Iterator[None]:
    """Sends the log to a file, and shows it as progress if a person is watching."""
    handlers: list[logging.Handler] = [
        logging.FileHandler(_writable(name), "w", "utf-8", errors="backslashreplace")
    ]
    if sys.stderr.isatty():
        handlers.append(progress := logging.StreamHandler())
        progress.setLevel(logging.INFO)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.handlers = handlers
    try:
        yield
    finally:
        log.handlers = []
        handlers[0].close()


def _leaderboard(results: list[Result]) -> str:
    text = io.StringIO()
    longest_path = max(len(result.path) for result in results)
    Console(file=text, width=max(120, longest_path + 90)).print(report.leaderboard(results))
    return text.getvalue().rstrip()
