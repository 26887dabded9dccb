"""`tilewright info`: the devices, their back ends and the build."""

import argparse
import platform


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
    else:
        rows["CUDA"] = "none: this build is CPU only. For GPUs, reinstall where there is nvcc"
    rows["torch"] = f"{torch.__version__}, on Python {platform.python_version()}"

    devices = library.devices()
    for device in devices:
        if device["sm"]:
            size = f"sm {device['sm']}, {device['processors']} SMs"
        else:
            size = f"{build['cpu_instruction_set']}, {torch.get_num_threads()} threads"
        backends = ", ".join(device["backends"])
        rows[device["device"]] = f"{device['name']} ({size}); back ends: {backends}"
    if build["cuda_version"] and len(devices) == 1:
        rows["GPU"] = f"none is visible, or its driver is too old for CUDA {build['cuda_version']}"

    for label, text in rows.items():
        print(f"{label:<12}{text}")
    return 0
