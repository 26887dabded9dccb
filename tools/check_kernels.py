"""Finds the faults in compiled kernels that cost speed silently, and need no GPU to see.

usage: python tools/check_kernels.py BUILD_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import sass

# Where the wheels of cuobjdump and of nvdisasm, which it runs, put their programs.
_CUDA_TOOLS = Path(sysconfig.get_path("platlib")) / "nvidia" / "cu13" / "bin"

# What a tcgen05 product needs, in order, and how the SASS of each step begins.
_BLACKWELL_STEPS = {
    "allocation of tensor memory": "UTCATOMSWS.FIND_AND_SET",
    "TMA load": "UTMALDG",
    "tcgen05.mma": "UTCHMMA",
    "commit": "UTCBAR",
    "wait": "SYNCS.PHASECHK",
    "read-back": "LDTM",
    "release": "UTCATOMSWS.AND",
}


def ptxas_faults(log: str) -> list[str]:
    """The C75xx messages say that wgmma was serialised, or that setmaxnreg was ignored."""
    return [line.strip() for line in log.splitlines() if "(C75" in line]


def is_for(generation: str, kernel: sass.Kernel) -> bool:
    """By its own name and namespace: a planner may well take a type from that namespace."""
    return generation in kernel.name.partition("<")[0]


def kernel_faults(kernel: sass.Kernel) -> Iterator[str]:
    for loop in sass.main_loops(kernel):
        spills = [f"{each.address:#x}" for each in loop if each.opcode in ("LDL", "STL")]
        if spills:
            yield f"uses local memory in a main loop, at {', '.join(spills)}"
    if is_for("hopper", kernel):
        opcodes = {instruction.opcode for instruction in kernel.instructions}
        if not opcodes & {"HGMMA", "QGMMA"}:
            yield "has no wgmma (HGMMA)"
        if "UTMALDG" not in opcodes:
            yield "has no TMA load (UTMALDG)"
    if is_for("blackwell", kernel):
        yield from blackwell_faults(kernel)


def blackwell_faults(kernel: sass.Kernel) -> Iterator[str]:
    if kernel.architecture != "sm_100a":
        yield "is not built for sm_100a"
    remaining = (each.opcode + each.modifiers for each in kernel.instructions)
    for step, mnemonic in _BLACKWELL_STEPS.items():
        if not any(text.startswith(mnemonic) for text in remaining):
            yield f"has no {step} ({mnemonic}) in its place"
            return


def shared_symbols(object_file: Path) -> list[str]:
    """The linker keeps any one copy of a weak symbol, so one built for AVX could run on any CPU."""
    lines = _output("nm", "--demangle", "--defined-only", object_file).splitlines()
    symbols = [line.split(maxsplit=2)[1:] for line in lines]
    # DW.ref symbols are the addresses that exception tables use, and hold no code.
    return [name for kind, name in symbols if kind in "WVu" and not name.startswith("DW.ref.")]


def disassemble(binary: Path) -> list[sass.Kernel]:
    kernels = sass.parse(_output("cuobjdump", "-sass", binary))
    for kernel in kernels:
        kernel.name = _output("c++filt", "--no-params", kernel.name).strip()
    return kernels


def _output(*command: str | Path) -> str:
    environment = os.environ | {"PATH": f"{_CUDA_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(command, env=environment, text=True)


def build_faults(build: Path) -> Iterator[str]:
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = {Path(each["file"]): build / each["output"] for each in commands}
    kernels: list[sass.Kernel] = []
    for source, object_file in objects.items():
        if source.match("cpu/simd/avx*.cpp"):
            for name in shared_symbols(object_file):
                yield f"{source.name}: other files can link to its copy of {name}"
        elif source.suffix == ".cu":
            for message in ptxas_faults(Path(f"{object_file}.log").read_text()):
                yield f"{source.name}: {message}"
            kernels += disassemble(object_file)

    if not any(source.suffix == ".cu" for source in objects):
        print("SKIPPED the CUDA kernels: this build is CPU only")
        return
    print(f"Read {len(kernels)} CUDA kernels")
    for generation in ("hopper", "blackwell"):
        if not any(is_for(generation, kernel) for kernel in kernels):
            yield f"the build has no {generation.title()} kernel"
    for kernel in kernels:
        for fault in kernel_faults(kernel):
            yield f"{kernel.name} for {kernel.architecture} {fault}"


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the kernels of a finished build.")
    parser.add_argument("build", type=Path, help="CMake's build folder")
    faults = list(build_faults(parser.parse_args().build))
    print(*faults, f"{len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
