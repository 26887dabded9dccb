"""`tilewright info`: the devices, their back ends and the build."""

import argparse
import platform
from collections.abc import Mapping
from typing import Any

_OLDEST = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-prefix",
        action="store_true",
        help="print only the folder to put in CMAKE_PREFIX_PATH for find_package(tilewright)",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from tilewright._native import PREFIX, library

    if args.cmake_prefix:
        print(PREFIX)
        return 0

    build = library.build_info()
    rows = {"tilewright": f"{build['version']}, built by {build['compiler']}, in {PREFIX}"}
    if build["cuda_version"]:
        rows["CUDA"] = f"{build['cuda_version']}, for sm {build['cuda_architectures']}"
        if build["cuda_ptx"]:
            rows["CUDA"] += f", with PTX of sm {build['cuda_ptx']} for other cards"
    else:
        rows["CUDA"] = "none: this build is CPU only. For GPUs, reinstall where there is nvcc"
    for backend in dict.fromkeys(name.partition(".")[0] for name in build["never_run"]):
        names = ", ".join(name for name in build["never_run"] if name.startswith(f"{backend}."))
        rows[backend.title()] = f"verified, never run; used only if named or tuned: {names}"
    rows["torch"] = f"{torch.__version__}, on Python {platform.python_version()}"

    devices = library.devices()
    for device in devices:
        if device["sm"]:
            size = f"sm {device['sm']}, {device['processors']} SMs"
        else:
            size = f"{build['cpu_instruction_set']}, {torch.get_num_threads()} threads"
        rows[device["device"]] = f"{device['name']} ({size}); {_use_of(device)}"
    if build["cuda_version"] and len(devices) == 1:
        rows["GPU"] = f"none is visible, or its driver is too old for CUDA {build['cuda_version']}"

    for label, text in rows.items():
        print(f"{label:<12}{text}")
    return 0


def _use_of(device: Mapping[str, Any]) -> str:
    """Which code a device runs, and its back ends."""
    sm, backends = device["sm"], f"back ends: {', '.join(device['backends'])}"
    remedy = f"install again with TILEWRIGHT_CUDA_ARCHITECTURES={sm}"
    if not sm:
        return backends
    if device["machine_code"]:
        return f"machine code for sm {device['machine_code']}; {backends}"
    if device["needs_ptx"]:
        compiling = "the driver compiles PTX at run time"
        return f"no machine code, so {compiling} (to avoid that, {remedy}); {backends}"
    return f"this build has no code for it: {remedy if sm >= _OLDEST else 'it is too old'}"
