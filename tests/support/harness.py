"""Runs one case on every operator that supports it, and reports all their faults together.

Time on a GPU is dear, so one run should tell as much as it can. An operator that faults or hangs
takes its process's CUDA context with it. It is then named in a file that all workers share, and
the rest of the run leaves it out. Operators whose names differ only in their numbers share a
kernel, so after a few such losses all of them are left out.

TILEWRIGHT_TEST_OPERATORS, a regular expression, narrows the operators that are run.
"""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

from tilewright._native import library
from tilewright.testing.memory import poisoned_allocations
from tilewright.testing.trials import attention_trial

# The scalar reference takes about a tenth of a second for this many multiplications.
REFERENCE_WORK = 4e7
FAULTS_SHOWN = 3  # In full. The others get a line each.
LOSSES_IN_A_FAMILY = 3
DEFAULT = "(default)"

needs_cuda_build = pytest.mark.skipif(
    "90a" not in library.build_info()["cuda_architectures"],
    reason="needs a build with the Hopper kernels, though no GPU",
)


@dataclass
class Ledger:
    """What this process is doing, and what it has found in the current test."""

    casualties: Path | None = None
    suspect: str = ""  # The operator that is running, or else the test function.
    outcomes: list[tuple[str, bool]] = field(default_factory=list)

    def retire(self, cause):
        with self.casualties.open("a") as file:
            print(self.suspect, cause, file=file)

    def retired(self):
        lines = self.casualties.read_text().splitlines() if self.casualties.exists() else []
        return {line.split()[0] for line in lines}


LEDGER = Ledger()


def survivors(names):
    def family(name):
        return re.sub(r"\d+", "", name)

    retired = LEDGER.retired()
    losses = Counter(map(family, retired))
    return [n for n in names if n not in retired and losses[family(n)] < LOSSES_IN_A_FAMILY]


def device_error():
    """The error that has ended this process's CUDA context, if one has."""
    if not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def each_operator(names, case, check):
    """Calls `check(name)`, which returns a fault or None, and fails with all the faults.

    The name None stands for the library's own choice.
    """
    assert names, f"no operator supports {case}"
    pattern = os.environ.get("TILEWRIGHT_TEST_OPERATORS", "")
    names = [name or DEFAULT for name in names]
    names = survivors(name for name in names if re.search(pattern, name))
    if not names:
        pytest.skip("every operator for this case is filtered out, or has crashed before")
    title = str(case)  # Describing a problem reads its lengths, which a crash would prevent.
    faults, test = defaultdict(list), LEDGER.suspect
    for name in names:
        LEDGER.suspect = name
        try:
            fault = check(None if name == DEFAULT else name)
        except (RuntimeError, ValueError) as error:
            fault = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        if lost := device_error():
            LEDGER.retire(f"crashed ({lost}) on {title}")
            test = ""  # The blame is placed.
            fault = f"crashed, so the operators after it did not run: {lost}"
        LEDGER.outcomes.append((name, not fault))
        if fault:
            faults[fault].append(name)
        if lost:
            break
    LEDGER.suspect = test
    if faults:
        lines = [f"[{', '.join(names)}] {fault}" for fault, names in faults.items()]
        lines[FAULTS_SHOWN:] = [line.partition("\n")[0] for line in lines[FAULTS_SHOWN:]]
        wrong = sum(map(len, faults.values()))
        heading = f"{wrong} of {len(names)} operators fail on {title}"
        pytest.fail("\n".join([heading, *lines]), pytrace=False)


def operators_of(problem, **options):
    """The operators that a call can choose, and the reference where it is quick enough."""
    names = problem.operators(**options)
    if problem.q.is_cpu:
        pairs = sum(request.q_len * request.kv_len for request in problem.requests())
        if pairs * problem.heads * (problem.q.shape[-1] + problem.v.shape[-1]) <= REFERENCE_WORK:
            names += problem.operators(backend="reference", **options)
    return names


def verify(problem, *, out_layout="contiguous", out_dtype=None, lse=True, sample=None, rows=None):
    """Checks every operator against fp64, in poisoned memory.

    With no `out_layout`, the call allocates its output. `rows` gives answers that are known
    without the oracle: a value for each row, or for some as a dict, in the order of packed rows.
    """
    trial = attention_trial(problem, out_layout, out_dtype=out_dtype, lse=lse, sample=sample)

    def judge(out, *lse):
        return trial.judge(out, *lse) or (rows_fault(out, rows) if rows else None)

    names = operators_of(problem, **trial.new_outputs())
    each_operator(names, trial, replace(trial, judge=judge).fault)


def verify_trial(trial):
    each_operator(trial.operators(), trial, trial.fault)


def verify_with_reference(trial):
    on_cpu = trial.problem.tensors()[0].is_cpu
    names = trial.operators() + (trial.operators(backend="reference") if on_cpu else [])
    each_operator(names, trial, trial.fault)


def rows_fault(out, rows):
    """Whether each of these rows holds its one value throughout, to within rounding."""
    packed = out.transpose(1, 2).flatten(0, 1) if out.dim() == 4 else out
    rows = rows if isinstance(rows, dict) else dict(enumerate(rows))
    got = packed.float()[list(rows)].flatten(1).cpu()
    wanted = torch.tensor(list(rows.values()), dtype=torch.float32)[:, None]
    if ((got - wanted).abs() <= torch.finfo(out.dtype).eps * wanted.abs()).all():
        return None
    return f"rows lie between {got.amin(1).tolist()} and {got.amax(1).tolist()}, not at {rows}"


def side_streams(device, count):
    """Streams that start after all the work so far. The CPU's do nothing."""
    module = torch.get_device_module(device)
    module.synchronize()
    return module, [module.Stream() for _ in range(count)]


def record(call, device):
    """A function that repeats the call: on a GPU, as a graph that poisons its own allocations."""
    if device.type == "cpu":
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), poisoned_allocations():
        result = call()

    def replay():
        graph.replay()
        return result

    return replay
