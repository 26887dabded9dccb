"""One run of `tilewright tune`: gather the sizes, deal them to workers, save and report."""

import argparse
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path

from tilewright._tuning.entries import Entry, Remarks, TypeFlags, Winner, read_entries
from tilewright._tuning.sizes import Gemm, group_sizes_for
from tilewright.tune.model import model_entries
from tilewright.tune.outputs import (
    BenchmarkTable,
    CandidateTable,
    ResultsFile,
    default_results_path,
)
from tilewright.tune.report import Report, counted, note
from tilewright.tune.tasks import Action, Method, Outcome, Seat, Task
from tilewright.tune.workers import Process, Worker, deal

DEFAULT_TOKENS = (1, 16, 128, 1024, 4096)
_DEFAULT_TABLE = Path("benchmarking_results.csv")


def _check_flags(args: argparse.Namespace) -> None:
    """A flag that would do nothing is likely a mistake."""
    lengths = {"-m": args.m, "-n": args.n, "-k": args.k}
    if any(lengths.values()) and (missing := [flag for flag, n in lengths.items() if not n]):
        raise ValueError(f"one size needs -m, -n and -k, but lacks {' and '.join(missing)}")
    if not (args.m or args.gemm_size_file or args.model):
        raise ValueError("no sizes are given: use -m -n -k, --gemm_size_file or --model")
    if (args.col_a or args.col_b) and not args.m:
        note("-col_a and -col_b are for -m -n -k alone: other sizes keep their own layouts")
    if (args.tokens or args.tp) and not args.model:
        raise ValueError("--tokens and --tp go with --model")
    if args.exhaustive and (args.benchmark or args.compare_wo_tuning):
        raise ValueError("--exhaustive is for tuning: --benchmark and --compare_wo_tuning do none")


def _gather(args: argparse.Namespace) -> list[Entry]:
    _check_flags(args)
    remarks = Remarks()
    a, out = (word and remarks.type_named(word) for word in (args.dtype_a, args.dtype_c))
    b = args.dtype_b and remarks.weights_named(args.dtype_b)
    flags = TypeFlags(a, b, out, args.block_scales, args.group_size or 0)
    a, b, out = flags.resolved()
    # This refuses an unsupported mix of types.
    one = Gemm(m=1, n=1, k=1, b_column_major=True, a=a, b=b, out=out)

    entries = []
    if args.gemm_size_file:
        entries += read_entries(args.gemm_size_file, flags, remarks)
        if not entries:
            raise ValueError(f"{args.gemm_size_file}: the file has no entries")
    if args.model:
        entries += model_entries(args.model, flags, args.tokens or DEFAULT_TOKENS, args.tp or 1)
    if args.m:
        one = replace(one, m=args.m, n=args.n, k=args.k, block_scales=args.block_scales)
        one = replace(one, group_size=flags.group_size)
        entries.append(Entry(replace(one, a_column_major=args.col_a, b_column_major=args.col_b)))
    products = [entry.size for entry in entries if isinstance(entry.size, Gemm)]
    if args.block_scales and not any(size.block_scales for size in products):
        note("--block_scales changes no size: it is for fp8 and bf8 ones that do not say")
    if args.group_size and not any(group_sizes_for(s.b, s.block_scales) for s in products):
        note("--group_size changes no size: it is for int4 ones, and those with block scales")
    for text in remarks.notes():
        note(text)
    return entries


def _seat(args: argparse.Namespace, gpu: int, neighbours: int) -> Seat:
    return Seat(None if args.cpu else gpu, args.num_threads, neighbours, args.time_limit)


def _seats(args: argparse.Namespace) -> list[Seat]:
    if args.ngpus and args.gpu_ids and args.ngpus != len(args.gpu_ids):
        raise ValueError(f"--ngpus is {args.ngpus}, but --gpu_ids names {len(args.gpu_ids)}")
    gpus = args.gpu_ids or range(args.ngpus or 1)
    return [_seat(args, gpu, len(gpus)) for gpu in gpus]


def _seat_of_rank(args: argparse.Namespace) -> Seat:
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if (args.ngpus or args.gpu_ids) and (count := len(_seats(args))) != neighbours:
        raise ValueError(
            f"the flags name {counted(count, 'GPU')}, but torchrun has started"
            f" {counted(neighbours, 'rank')} here, and each takes one"
        )
    gpu = args.gpu_ids[local_rank] if args.gpu_ids else local_rank
    return _seat(args, gpu, neighbours)


class _Run:
    """Making one checks all input, so that nothing is refused once the work has begun."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._entries = _gather(args)
        self._method = Method(**{each.name: getattr(args, each.name) for each in fields(Method)})
        self._seconds: dict[str, float] = {}
        self._resumed: list[Winner] = []
        self._output: ResultsFile | BenchmarkTable | None = None
        if args.benchmark:
            self._output = BenchmarkTable(path := args.o or _DEFAULT_TABLE, self._entries)
        elif not args.compare_wo_tuning:
            self._output = ResultsFile(path := args.o or default_results_path(), self._entries)
        elif args.o or args.keep:
            note("--compare_wo_tuning times nothing, so it writes no file")
        self._kept = CandidateTable(path) if args.keep and self._output else None

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - start

    def _tasks(self, devices: set[str]) -> list[Task]:
        args, method = self._args, self._method
        if not isinstance(self._output, ResultsFile):
            action = Action.BENCHMARK if args.benchmark else Action.COMPARE
            compare = args.compare or args.compare_wo_tuning
            tasks = (Task(e.size, action, method, e.winner, compare) for e in self._entries)
            return list(dict.fromkeys(tasks))

        held, to_do = self._output.resume(devices), []
        for size in dict.fromkeys(entry.size for entry in self._entries):
            if (winner := held.get(size)) and winner.flags == method.flags():
                self._resumed.append(winner)
                to_do += [Task(size, Action.COMPARE, method, winner)] * args.compare
            else:
                to_do.append(Task(size, Action.TUNE, method, compare=args.compare))
        if self._resumed:
            print(f"Resuming: {self._output.path} has {counted(len(self._resumed), 'size')} done.")
        return to_do

    def _save(self, outcome: Outcome) -> None:
        task, winner = outcome.task, outcome.winner
        if self._kept and outcome.measurements:
            self._kept.add(outcome)
        if winner is None or winner.operator in outcome.faults:
            return
        if isinstance(self._output, ResultsFile):
            self._output.add(task.size, winner)
        elif self._output:
            self._output.add(task.size, task.stored, winner.microseconds)

    def on(self, workers: Sequence[Worker]) -> int:
        start = time.perf_counter()
        with self._phase("starting"):
            devices = [worker.device() for worker in workers]
        if not self._args.cpu and any(device.startswith("CPU") for device in devices):
            note("no GPU is usable, so the CPU stands in")
        tasks = self._tasks(set(devices))
        crew = ", ".join(f"{devices.count(name)} x {name}" for name in dict.fromkeys(devices))
        print(f"{counted(len(tasks), 'size')} to do, on {crew}.", flush=True)

        report = Report(self._entries, len(tasks), self._args.verbose)
        try:
            for item in deal(tasks, workers, self._args.jobs):
                if isinstance(item, Outcome):
                    with self._phase("saving"):
                        self._save(item)
                    report.add(item)
                else:
                    note(f"{item}; the others take over its sizes")
        except KeyboardInterrupt:
            if isinstance(self._output, ResultsFile) and self._output.path.exists():
                path = shlex.quote(str(self._output.path))
                note(f"stopped; the same command with --o {path} resumes")
            raise
        finally:
            if isinstance(self._output, BenchmarkTable):
                self._output.close(finished=len(report.outcomes) == len(tasks))
        return self._finish(report, time.perf_counter() - start)

    def _finish(self, report: Report, seconds: float) -> int:
        outcomes = report.outcomes
        report.summarise([*self._resumed, *(each.winner for each in outcomes if each.winner)])
        if self._args.time_breakdown:
            report.break_down(self._seconds)
        if not self._resumed and all(each.skipped for each in outcomes):
            raise ValueError("none of the sizes could be run")
        files = [file.path for file in (self._output, self._kept) if file and file.path.exists()]
        where = f" The results are in {' and '.join(map(str, files))}." * bool(files)
        print(f"Finished in {seconds:.1f} s.{where}")
        return int(any(each.faults or each.casualties or each.error for each in outcomes))


def _as_rank(args: argparse.Namespace, keep: Callable[[Worker], Worker]) -> int:
    own = keep(Process(_seat_of_rank(args)))
    from tilewright.tune import ranks  # torch loads here while it loads in the worker.

    job = ranks.Job()
    if job.rank > 0:
        ranks.lend(job, own)
        return 0
    try:
        others = [keep(ranks.Rank(job, rank)) for rank in range(1, job.ranks)]
        return _Run(args).on([own, *others])
    finally:
        job.leave()


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack:

        def keep(worker: Worker) -> Worker:
            return stack.enter_context(closing(worker))

        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            return _as_rank(args, keep)
        seats, checked = _seats(args), _Run(args)
        return checked.on([keep(Process(seat)) for seat in seats])
