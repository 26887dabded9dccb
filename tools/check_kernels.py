"""Finds the faults in compiled kernels that cost speed silently, and need no GPU to see.

usage: python tools/check_kernels.py BUILD_FOLDER [SOURCE_FOLDER]
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import sass

# Where the wheels of cuobjdump and of nvdisasm, which it runs, put their programs.
_CUDA_TOOLS = Path(sysconfig.get_path("platlib")) / "nvidia" / "cu13" / "bin"

# What any use of tensor memory needs, what a tcgen05 GEMM adds, and how the SASS of each begins.
_TENSOR_MEMORY_STEPS = {
    "allocation of tensor memory": "UTCATOMSWS.FIND_AND_SET",
    "read-back": "LDTM",
    "release": "UTCATOMSWS.AND",
}
_TCGEN05_STEPS = {
    "TMA load": "UTMALDG",
    "tcgen05.mma": "UTCHMMA",
    "commit": "UTCBAR",
    "wait": "SYNCS.PHASECHK",
}


def ptxas_faults(log: str) -> list[str]:
    """The C75xx messages say that wgmma was serialised, or that setmaxnreg was ignored."""
    return [line.strip() for line in log.splitlines() if "(C75" in line]


def is_for(generation: str, name: str) -> bool:
    """By its own name and namespace: a planner may well take a type from that namespace."""
    return generation in name.partition("<")[0]


def kernel_faults(kernel: sass.Kernel) -> Iterator[str]:
    for loop in sass.main_loops(kernel):
        spills = [f"{each.address:#x}" for each in loop if each.opcode in ("LDL", "STL")]
        if spills:
            yield f"uses local memory in a main loop, at {', '.join(spills)}"
    if is_for("hopper", kernel.name):
        opcodes = {instruction.opcode for instruction in kernel.instructions}
        if not opcodes & sass.WGMMA_OPCODES:
            yield "has no wgmma (HGMMA)"
        if "UTMALDG" not in opcodes:
            yield "has no TMA load (UTMALDG)"
    if is_for("blackwell", kernel.name):
        yield from blackwell_faults(kernel)


def blackwell_faults(kernel: sass.Kernel) -> Iterator[str]:
    if kernel.architecture != "sm_100a":
        yield "is not built for sm_100a"
    texts = {each.opcode + each.modifiers for each in kernel.instructions}

    def has(mnemonic: str) -> bool:
        return any(text.startswith(mnemonic) for text in texts)

    multiplies = any(map(has, _TCGEN05_STEPS.values()))
    for step, mnemonic in (_TENSOR_MEMORY_STEPS | (_TCGEN05_STEPS if multiplies else {})).items():
        if not has(mnemonic):
            yield f"has no {step} ({mnemonic})"


def shared_symbols(object_file: Path) -> list[str]:
    """The linker keeps any one copy of a weak symbol, so one built for AVX could run on any CPU."""
    lines = _output("nm", "--demangle", "--defined-only", object_file).splitlines()
    symbols = [line.split(maxsplit=2)[1:] for line in lines]
    # DW.ref symbols are the addresses that exception tables use, and hold no code.
    return [name for kind, name in symbols if kind in "WVu" and not name.startswith("DW.ref.")]


def disassemble(binary: Path) -> list[sass.Kernel]:
    kernels = sass.parse(_output("cuobjdump", "-sass", binary))
    if kernels:
        names = _output("c++filt", "--no-params", *(kernel.name for kernel in kernels))
        for kernel, name in zip(kernels, names.splitlines(), strict=True):
            kernel.name = name
    return kernels


def _output(*command: str | Path) -> str:
    environment = os.environ | {"PATH": f"{_CUDA_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(command, env=environment, text=True)


class Findings(NamedTuple):
    kernels: list[str]
    faults: list[str]


def read_cuda_object(object_file: Path) -> Findings:
    """Disassembling is slow, so the findings are kept until the object or these checks change."""
    kept = Path(f"{object_file}.findings")
    inputs = (object_file, Path(__file__), Path(sass.__file__))
    if kept.exists() and all(kept.stat().st_mtime > path.stat().st_mtime for path in inputs):
        return Findings(*json.loads(kept.read_text()))

    kernels = disassemble(object_file)
    log = Path(f"{object_file}.log").read_text()
    faults = [f"{object_file.stem}: {message}" for message in ptxas_faults(log)]
    for kernel in kernels:
        faults += [f"{kernel.name} for {kernel.architecture} {f}" for f in kernel_faults(kernel)]
    findings = Findings([kernel.name for kernel in kernels], faults)
    unfinished = kept.with_suffix(".partial")
    unfinished.write_text(json.dumps(findings))
    unfinished.replace(kept)
    return findings


def build_faults(build: Path, folder: Path | None = None) -> Iterator[str]:
    """The faults in every source of the build, or in those under `folder`."""
    cuda_objects = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, object_file = Path(entry["file"]).resolve(), build / entry["output"]
        if folder and not source.is_relative_to(folder.resolve()):
            continue
        if source.suffix == ".cu" and object_file.suffix != ".ptx":
            cuda_objects.append(object_file)
        elif " -mavx" in entry["command"]:
            for name in shared_symbols(object_file):
                yield f"{entry['output']}: other files can link to its copy of {name}"
    if not cuda_objects:
        print(f"SKIPPED the CUDA kernels: {folder or 'src'} has none in this build")
        return

    kernels = []
    cuda_objects.sort(key=lambda path: -path.stat().st_size)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(read_cuda_object, cuda_objects):
            kernels += findings.kernels
            yield from findings.faults
    print(f"Read {len(kernels)} CUDA kernels")
    for generation in ("hopper", "blackwell"):
        if not folder and not any(is_for(generation, name) for name in kernels):
            yield f"the build has no {generation.title()} kernel"


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the kernels of a finished build.")
    parser.add_argument("build", type=Path, help="CMake's build folder")
    parser.add_argument("folder", type=Path, nargs="?", help="only the sources under this one")
    args = parser.parse_args()
    faults = list(build_faults(args.build, args.folder))
    print(*faults, f"{len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
