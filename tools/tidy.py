"""Runs clang-tidy on every C++ and CUDA source of a configured build, and on the examples.

usage: python tools/tidy.py BUILD_FOLDER [SOURCE_OR_FOLDER ...]
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def clang_flags(source: Path, command: list[str]) -> list[str]:
    """The part of a g++ or nvcc command that changes what the code means, in clang's words."""
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    for previous, word in zip(["", *command], command, strict=False):
        if word.startswith(("-I", "-D", "-m", "-isystem", "-fopenmp")) or previous == "-isystem":
            flags.append(word)
    # libstdc++ 12 calls its own deprecated functions, and clang blames the caller.
    flags.append("-Wno-deprecated-declarations")
    if "-fopenmp" in flags:
        # clang-tidy's wheel has no omp.h, so it borrows the compiler's.
        headers = subprocess.check_output([command[0], "-print-file-name=include"], text=True)
        flags += ["-idirafter", headers.strip()]
    if source.suffix == ".cu":
        toolkit = Path(command[0]).resolve().parents[1]
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"]
        flags += [f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
        flags += ["-isystem", str(toolkit / "include" / "cccl")]
        flags.append("-Dmaxnreg(count)=")  # An attribute that only nvcc knows.
    return flags


def tidy(source: Path, command: list[str]) -> bool:
    start = time.monotonic()
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *clang_flags(source, command)],
        capture_output=True,
        text=True,
        check=False,
    )
    print(f"{time.monotonic() - start:4.0f} s  {source.relative_to(ROOT)}", flush=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description="Run clang-tidy.")
    parser.add_argument("build", type=Path, help="CMake's build folder")
    parser.add_argument("sources", type=Path, nargs="*", default=[ROOT], help="by default, all")
    args = parser.parse_args()

    entries = json.loads((args.build / "compile_commands.json").read_text())
    # A simd.cpp has a command for each instruction set, and each takes other branches of it.
    jobs = [(Path(each["file"]).resolve(), shlex.split(each["command"])) for each in entries]
    jobs += [(source, [f"-I{ROOT / 'include'}"]) for source in ROOT.glob("examples/cpp/*.cpp")]

    def is_chosen(source: Path) -> bool:
        return any(source.is_relative_to(path.resolve()) for path in args.sources)

    sources = {*ROOT.glob("src/**/*.cpp"), *ROOT.glob("src/**/*.cu"), *ROOT.glob("tests/**/*.cpp")}
    for source in sorted(filter(is_chosen, sources - {source for source, _ in jobs})):
        print(f"SKIPPED {os.path.relpath(source)}: not in this build")
    jobs = [job for job in jobs if is_chosen(job[0])]
    if not jobs:
        parser.error("none of those sources is in this build")
    jobs.sort(key=lambda job: job[0].suffix != ".cu")  # The slowest first.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda job: tidy(*job), jobs))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
