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
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from tilewright._files import is_stream, require_writable, write_atomically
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
    add("--unconfined", action="store_true", help="run entries that you trust with your own rights")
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
    """Returns 0 for any grade, 1 if a file is missing or the judge failed, and 130 on Ctrl-C."""
    results = [Result(path, error="not graded yet", finished=False) for path in args.files]
    troubles: list[str | None] = []
    interrupted = False
    try:
        _check_outputs(args)
        try:
            _grade_all(args, results)
        except KeyboardInterrupt:
            interrupted = True
            _mark_the_rest(results, lambda path: Result(path, error="interrupted", finished=False))
        _write_files(args, results, streams=True)
    except Exception as error:
        troubles.append(_crashed("", error).error)
        _mark_the_rest(results, partial(_crashed, error=error))
    for result in results:
        named = {"submission": result.path} if len(results) > 1 else {}
        print(json.dumps(report.verdict(result) | named))
    troubles += [result.error for result in results if result.missing or result.judge_crashed]
    for trouble in dict.fromkeys(troubles):
        print(f"tilewright judge: error: {trouble}", file=sys.stderr)
    if len(results) > 1:
        sys.stdout.flush()
        print(_leaderboard(results), file=sys.stderr)
    return 130 if interrupted else 1 if troubles else 0


def _mark_the_rest(results: list[Result], mark: Callable[[str], Result]) -> None:
    results[:] = [r if r.finished or r.judge_crashed else mark(r.path) for r in results]


def _grade_all(args: argparse.Namespace, results: list[Result]) -> None:
    """Fills in the results one by one, and saves each, so that a kill loses no finished grade."""
    sources = [_read(path) for path in args.files]  # So that no entry can change a later one.
    allowed = _allowed_libraries(args.allow)
    # The judge opens first: a bad suite or device must leave the last run's log alone.
    with contextlib.closing(_open_judge(args)) as judge, _logging_to(args.log_file):
        log.info("%s", judge.describe())
        for index, (path, source) in enumerate(zip(args.files, sources, strict=True)):
            log.info("Grading %s", path)
            try:
                result = (
                    source if isinstance(source, Result) else judge.grade(path, source, allowed)
                )
            except Exception as error:
                log.debug("The judge crashed", exc_info=True)
                result = _crashed(path, error)
            results[index] = result
            log.info("\n%s", report.summary(result))
            _write_files(args, results, streams=False)
        if len(results) > 1:
            log.debug("\n%s", _leaderboard(results))


def _open_judge(args: argparse.Namespace) -> "Judge":
    # Imported here, because torch takes seconds that --help should not.
    from tilewright.judge.devices import open_device
    from tilewright.judge.grading import Judge
    from tilewright.judge.workspace import Confinement

    device = open_device(args.device)
    suite = load_suite(args.suite, device.where.type)
    suite = replace(
        suite,
        time_limit=args.time_limit or suite.time_limit,
        performance=() if args.skip_perf else suite.performance,
    )
    graders_files = [*_outputs(args).values(), *filter(Path.is_file, [Path(args.suite)])]
    confinement = Confinement([Path(path) for path in args.files], graders_files)
    memory_limit = int(args.memory_limit * 2**30)
    return Judge(device, suite, memory_limit, None if args.unconfined else confinement)


def _read(path: str) -> bytes | Result:
    """A submission's source, or the result of having none to grade."""
    try:
        with Path(path).open("rb") as file:
            source = file.read(_MOST_SOURCE_BYTES + 1)
    except OSError as error:
        if "*" in path:  # The shell's doing, and no reason to replace a class's scores with a 0.
            raise JudgeError(f"no file matches {path}") from error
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
    return Result(path, error=cause, judge_crashed=True, finished=False)


def _outputs(args: argparse.Namespace) -> dict[str, Path]:
    """The files to write, by their flags."""
    given = {"--score-file": args.score_file, "--log-file": args.log_file}
    given["--output-json"] = args.output_json
    return {flag: Path(name) for flag, name in given.items() if name is not None}


def _check_outputs(args: argparse.Namespace) -> None:
    """Fails now, rather than after the grading, if a result could not be saved."""
    taken = {Path(path).resolve(): "a submission" for path in args.files}
    if Path(args.suite).is_file():
        taken[Path(args.suite).resolve()] = "the suite"
    for flag, given in _outputs(args).items():
        if not (path := given.resolve()).is_char_device():
            if path in taken:
                raise JudgeError(f"{flag} {given} would overwrite {taken[path]}")
            taken[path] = flag
        given.parent.mkdir(parents=True, exist_ok=True)
        require_writable(given)


def _write_files(args: argparse.Namespace, results: list[Result], *, streams: bool) -> None:
    """Replaces the last run's files, once there is a grade. A stream can be written only once."""
    if not any(result.finished for result in results):
        return
    document: object = report.details(results[0])
    scores = f"{report.score(results[0])}\n"
    if len(results) > 1:
        ranks = report.ranked(results)
        document = [report.details(result) | {"rank": rank} for rank, result in ranks]
        scores = "".join(f"{report.score(result)}\t{result.path}\n" for _, result in ranks)
    details = json.dumps(document, indent=2) + "\n"
    for name, text in ((args.score_file, scores), (args.output_json, details)):
        if name is not None and (streams or not is_stream(Path(name))):
            write_atomically(name, text)


@contextlib.contextmanager
def _logging_to(name: str) -> Iterator[None]:
    """Sends the log to a file, and shows it as progress if a person is watching."""
    handlers: list[logging.Handler] = [
        logging.FileHandler(name, "w", "utf-8", errors="backslashreplace")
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
