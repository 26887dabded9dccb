"""Runs `selftest`, `stress` and `bench`, and gathers all that they say in one file.

Each part is a process of its own, so whatever one does to its GPU, the next starts afresh. Within a
part, `--time-limit` gets past a kernel that hangs or crashes.
"""

import argparse
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from tilewright._files import RunningResults, is_stream, read_limited
from tilewright._measuring.device import visible_gpus
from tilewright._measuring.isolation import describe_exit
from tilewright._native import library

_FORMAT = "tilewright checkup 1"
_SUITES = ("attention", "gemm", "grouped", "moe")
_QUICK_SHAPES = {
    "attention": "heads=4,kv_heads=2,seq=256,dim=128,causal=true",
    "gemm": "m=256,n=256,k=256",
}
_MOST_LINES = 4000  # Of a part's output: a wrong kernel fails thousands of cases.
_MOST_BYTES = 1 << 28


def _parts(args: argparse.Namespace, on_gpu: bool) -> dict[str, list[str]]:
    """The words of each part's command."""
    limit = ["--time-limit", str(args.time_limit)]
    common = limit if on_gpu else [*limit, "--cpu"]
    few = ["--only", "cases,indices", "--cases", "200" if on_gpu else "12"]
    parts = {
        "selftest": ["selftest", *limit, "--verbose", "--device", "cuda:0" if on_gpu else "cpu"],
        "stress": ["stress", *common, *few * args.quick],
    }
    # A GPU has hundreds of operators, and by default bench takes those that have never run.
    bench = [*common, "--quick", *["--backend", "each"] * (not on_gpu)]
    if not args.quick:
        return parts | {"bench": ["bench", *_SUITES, *bench]}
    for suite, shape in _QUICK_SHAPES.items():
        parts[f"bench {suite}"] = ["bench", suite, "--shape", shape, "--window", "5", *bench]
    return parts


def _driver() -> list[str]:
    """A line for each card, as nvidia-smi gives it, or why there is none."""
    fields = "name,driver_version,vbios_version,memory.total,power.limit,clocks.max.sm"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [str(error)]
    return (done.stdout + done.stderr).splitlines()


def _machine() -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "build": library.build_info(),
        "devices": library.devices(),
        "driver": _driver(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "variables": {k: v for k, v in os.environ.items() if k.startswith("TILEWRIGHT_")},
    }


def _run_command(words: list[str], limit: float, lines: list[str]) -> str:
    """Shows the output and adds it to `lines`. Gives "passed", or how it failed."""
    with subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", "-m", "tilewright", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="backslashreplace",
        start_new_session=True,  # So that its workers can be killed with it.
    ) as process:
        assert process.stdout is not None
        output = process.stdout

        def listen() -> None:
            for line in output:
                print(line, end="", flush=True)
                lines.append(line.rstrip())

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"hung: killed after {limit} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            listener.join()
    if status in (0, 1):
        return "failed" if status else "passed"
    return f"{'crashed' if status < 0 else 'failed'}: {describe_exit(status)}"


def _run_part(part: dict[str, Any], words: list[str], limit: float) -> None:
    """Fills `part` in, as far as it gets."""
    lines: list[str] = []
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "bench.json")
        try:
            more = ["--json", str(figures)] * (words[0] == "bench")
            part["result"] = _run_command([*words, *more], limit, lines)
        finally:
            if (extra := len(lines) - _MOST_LINES) > 0:
                lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [f"({extra} lines are left out)"]
            part |= {"seconds": round(time.monotonic() - start, 1), "output": lines}
            if figures.exists():
                part["figures"] = json.loads(figures.read_text())


def _require_no_other_file(path: Path) -> None:
    if is_stream(path) or not path.is_file() or not path.stat().st_size:
        return
    with suppress(ValueError, RecursionError):
        content = json.loads(read_limited(path, _MOST_BYTES))
        if isinstance(content, dict) and content.get("format") == _FORMAT:
            return
    raise ValueError(f"--json would overwrite {path}, which is not a checkup's report")


def run(args: argparse.Namespace) -> int:
    _require_no_other_file(args.json)
    file, report = RunningResults(args.json), _machine()
    device = "cuda" if visible_gpus() and not args.cpu else "cpu"
    commands = _parts(args, device == "cuda")
    parts: dict[str, dict[str, Any]] = {
        name: {"command": shlex.join(["tilewright", *words]), "result": "not run"}
        for name, words in commands.items()
    }

    def save() -> None:
        file.save(json.dumps(report | {"device": device, "parts": parts}, indent=1) + "\n")

    finished = False
    try:
        for name, words in commands.items():
            print(f"\n== {parts[name]['command']}", flush=True)
            parts[name]["result"] = "unfinished"  # This stays if the machine itself goes down.
            save()
            _run_part(parts[name], words, args.part_limit)
        finished = True
    finally:
        save()
        file.close(finished)

    print(f"\n== On the {'GPU' if device == 'cuda' else 'CPU'}")
    for name, part in parts.items():
        print(f"{name}: {part['result']} ({part['seconds']} s)")
    print(f"The report is in {file.path}.")
    return int(any(part["result"] != "passed" for part in parts.values()))
