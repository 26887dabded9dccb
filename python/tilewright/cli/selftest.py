"""`tilewright selftest`: runs QK, softmax and PV each alone, and compares them with fp64."""

import argparse
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any

from tilewright._measuring.isolation import Caller, StepLostError, caller_for, watched
from tilewright.cli._flags import add_time_limit

Result = Mapping[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: every device)")
    parser.add_argument(
        "--form", help="hopper, portable, blackwell, cpu, or one such as cpu.avx2 (default: all)"
    )
    parser.add_argument("--verbose", action="store_true", help="show the cases that pass too")
    add_time_limit(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright._native import library

    devices = list(library.devices())
    present = [device["device"] for device in devices]
    if not any(_selects(args.device, name, ":") for name in present):
        raise ValueError(f"there is no device '{args.device}' here, only {', '.join(present)}")
    # The library lists the CPU first, and then the GPUs in order.
    offered = [
        (device, gpu, form)
        for gpu, device in enumerate(devices, start=-1)
        if _selects(args.device, device["device"], ":")
        for form in _forms_of(gpu)
    ]
    chosen = [
        (device, gpu, form) for device, gpu, form in offered if _selects(args.form, form, ".")
    ]
    if not chosen:
        wanted = "no form" if args.form is None else f"no form '{args.form}'"
        forms = ", ".join(dict.fromkeys(form for _, _, form in offered)) or "none"
        raise ValueError(f"{wanted} can run here; those that can: {forms}")

    passed = True
    has_never_run = any(device["never_run"] for device, _, _ in chosen)
    with closing(caller_for(args.time_limit, has_never_run)) as caller:
        for device, gpu, form in chosen:
            print(f"{form} on {device['name']} ({device['device']})", flush=True)
            passed &= _test(caller, gpu, form, args.verbose)
    if args.device is None and present == ["cpu"]:
        print("No GPU was tested. `tilewright info` says why there is none.")
    print(_verdict(passed))
    return 0 if passed else 1


def _forms_of(gpu: int) -> Sequence[str]:
    from tilewright._native import library

    try:
        return list(library.selftest_forms(gpu))
    except RuntimeError as error:  # The build has no code for that card.
        raise ValueError(str(error)) from None


def _run_form(gpu: int, form: str) -> list[Result] | str:
    """Its cases' results, or CUDA's error."""
    from tilewright._native import library

    try:
        with watched(None, form):
            return list(library.selftest(gpu, form))
    except RuntimeError as error:
        return str(error)


def _test(caller: Caller, gpu: int, form: str, verbose: bool) -> bool:
    try:
        results = caller.call(_run_form, gpu, form)
    except StepLostError as lost:
        results = f"{form} {lost}"
    if isinstance(results, str):
        print(f"  FAILED: {results}")
        caller.close()  # The next form gets a new CUDA context.
        return False
    return _report(results, verbose)


def _selects(choice: str | None, name: str, separator: str) -> bool:
    return choice in (None, name, name.partition(separator)[0])


def _report(results: Sequence[Result], verbose: bool) -> bool:
    for stage, group in groupby(results, key=lambda result: result["stage"]):
        cases = list(group)
        errors = [case["error"] for case in cases]
        worst = math.nan if any(map(math.isnan, errors)) else max(errors)
        verdict = _verdict(all(case["passed"] for case in cases))
        print(f"  {stage:<8}{len(cases):3} cases  worst relative error {worst:<7.1e}  {verdict}")
        for case in cases:
            if verbose or not case["passed"]:
                figures = f"{case['error']:<7.1e}  limit {case['limit']:.0e}"
                print(f"    {case['inputs']:<35}{figures}  {_verdict(case['passed'])}")
    return all(result["passed"] for result in results)


def _verdict(passed: bool) -> str:
    return "PASSED" if passed else "FAILED"
