"""Breaks each kernel family on purpose, and checks that the tests notice.

usage: python tools/mutate.py build FOLDER
       python tools/mutate.py run FOLDER/kit {cpu,cuda}

One build, of a copy of the tree, holds all of faults.yaml behind a switch. A fault counts as caught
if a test fails with it, and passes without it. FOLDER/kit can be moved to another machine.
"""

import argparse
import contextlib
import ctypes
import io
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[1]
PATIENCE_SECONDS = 120
Fault = dict[str, str]

# Each CUDA source has its own copy of the switch, as no device code is linked.
SWITCH = {
    "src/core/fault.h": """#pragma once
#include <vector>
inline int host_fault = 0;
inline std::vector<void (*)()>& fault_setters() { static std::vector<void (*)()> all; return all; }
#ifdef __CUDACC__
static __constant__ int device_fault;
static void set_device_fault() {
  cudaMemcpyToSymbol(device_fault, &host_fault, sizeof(int));
  cudaDeviceSynchronize();
  cudaGetLastError();  // This source may have no code for this GPU.
}
static const bool kSetterIsKnown = (fault_setters().push_back(set_device_fault), true);
#endif
#ifdef __CUDA_ARCH__
#define BROKEN(number) (device_fault == (number) ? 1 : 0)
#else
#define BROKEN(number) (host_fault == (number) ? 1 : 0)
#endif
""",
    "src/core/fault.cpp": """#include "core/fault.h"
extern "C" [[gnu::visibility("default")]] void choose_fault(int number, int on_device) {
  host_fault = number;
  if (on_device) for (auto set : fault_setters()) set();
}
""",
}


def read_faults(folder: Path) -> dict[int, Fault]:
    return dict(enumerate(yaml.safe_load((folder / "faults.yaml").read_text()), 1))


def device_of(fault: Fault) -> str:
    """An operation's CPU kernels are in its cpu.cpp or its cpu/."""
    return "cpu" if "cpu" in Path(fault["file"]).with_suffix("").parts else "cuda"


def broken_sources(faults: dict[int, Fault]) -> dict[str, str]:
    """The new text of each file that has a fault."""
    texts: dict[str, str] = {}
    for number, fault in faults.items():
        path = f"src/{fault['file']}"
        text = texts.get(path) or '#include "core/fault.h"\n' + (ROOT / path).read_text()
        if (count := text.count(fault["right"])) != 1:
            raise ValueError(f"{path} has {fault['right']!r} {count} times, and must have it once")
        wrong = fault["wrong"].replace("BROKEN", f"BROKEN({number})")
        texts[path] = text.replace(fault["right"], wrong)
    return texts


def build(folder: Path) -> int:
    tree, objects, kit = folder / "tree", folder / "build", folder / "kit"
    sources = [ROOT / "CMakeLists.txt", ROOT / "python/tilewright/__init__.py"]
    sources += [path for part in ("cmake", "include", "src") for path in (ROOT / part).rglob("*.*")]
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in sources}
    texts |= SWITCH | broken_sources(read_faults(ROOT / "tools"))
    for stale in set(tree.rglob("*.*")) - {tree / name for name in texts}:
        stale.unlink()
    for name, text in texts.items():  # What has not changed is not compiled again.
        if not (tree / name).exists() or (tree / name).read_text() != text:
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(text)

    options = ["-GNinja", "-DTILEWRIGHT_BUILD_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", tree, "-B", objects, *options], check=True)
    subprocess.run(["cmake", "--build", objects], check=True)
    built = shutil.ignore_patterns("__pycache__", "lib", "include")
    for source, name in (("python/tilewright", "tilewright"), ("tests", "tests")):
        shutil.copytree(ROOT / source, kit / name, ignore=built, dirs_exist_ok=True)
    for source in ("pyproject.toml", "tools/faults.yaml"):
        shutil.copy(ROOT / source, kit)
    return subprocess.call(["cmake", "--install", objects, "--prefix", kit / "tilewright"])


class Outcomes:
    """Runs pytest in this process, to the first failure."""

    def __init__(self, *words: str) -> None:
        self.passed = 0
        self.failure: pytest.TestReport | None = None
        self.output = io.StringIO()
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(self.output):
            pytest.main(["-qx", "-pno:cacheprovider", f"--basetemp={scratch}/a", *words], [self])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.failed:
            self.failure = report
        self.passed += report.when == "call" and report.passed


def try_fault(number: int, fault: Fault, device: str) -> None:
    library, on_gpu = ctypes.CDLL("tilewright/lib/libtilewright.so"), device == "cuda"
    library.choose_fault(number, on_gpu)
    broken = Outcomes(*shlex.split(f"tests/{fault['tests']}"), "-m", "gpu" if on_gpu else "not gpu")
    if not broken.failure:
        verdict, detail = "MISSED", broken.output.getvalue().strip().rpartition("\n")[2]
    else:
        library.choose_fault(0, on_gpu)
        verdict = "caught" if Outcomes(broken.failure.nodeid).passed else "FAILS ANYWAY"
        detail = f"{broken.failure.nodeid}, after {broken.passed} passed"
    print(f"{verdict}: {fault['name']}\n  {detail}", flush=True)
    sys.exit(verdict != "caught")


def run(kit: Path, device: str) -> int:
    os.chdir(kit)
    sys.path.insert(0, str(kit))
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    from tilewright._native import PREFIX  # Once for all the forks. It does not start CUDA.

    if PREFIX.parent != kit:
        raise ValueError(f"the package at {PREFIX} was imported in place of the one in {kit}")
    fork = multiprocessing.get_context("fork").Process
    trials = [
        fork(target=try_fault, args=(number, fault, device), name=fault["name"], daemon=True)
        for number, fault in read_faults(kit).items()
        if device_of(fault) == device
    ]
    deadline = time.monotonic() + PATIENCE_SECONDS
    for trial in trials:
        trial.start()
    for trial in trials:
        trial.join(max(deadline - time.monotonic(), 0))
        if trial.exitcode not in (0, 1):
            print(f"CRASHED OR HUNG: {trial.name}")
    caught = sum(trial.exitcode == 0 for trial in trials)
    print(f"The tests caught {caught} of {len(trials)} faults.")
    return int(caught < len(trials))


def main() -> int:
    parser = argparse.ArgumentParser(description="Break each kernel family, and run its tests.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build").add_argument("folder", type=Path)
    running = commands.add_parser("run")
    running.add_argument("folder", type=Path)
    running.add_argument("device", choices=["cpu", "cuda"])
    args = parser.parse_args()
    folder = args.folder.resolve()
    return build(folder) if args.command == "build" else run(folder, args.device)


if __name__ == "__main__":
    sys.exit(main())
