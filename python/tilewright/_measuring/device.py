"""The device under test: which it is, its free memory, and whether it still works."""

from pathlib import Path
from typing import Any

import torch

from tilewright._native import library


def visible_gpus() -> list[dict[str, Any]]:
    """Those that both torch and the library can see."""
    return list(library.devices()[1:]) if torch.cuda.is_available() else []


def default_device() -> torch.device:
    """A GPU, if there is one. The CPU does not stand in for one that the build has no code for."""
    gpus = visible_gpus()
    if gpus and not any(gpu["backends"] for gpu in gpus):
        raise ValueError(
            f"this build has no code for sm_{gpus[0]['sm']}; for a card from sm_80 on,"
            " install it again with TILEWRIGHT_CUDA_ARCHITECTURES unset"
        )
    return torch.device("cuda" if gpus else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{library.devices()[0]['name']}, {torch.get_num_threads()} threads"


def never_run_on(device: torch.device) -> tuple[str, ...]:
    """The device's operators that have never run on their hardware."""
    position = 0 if device.type == "cpu" else 1 + (device.index or 0)
    return tuple(library.devices()[position]["never_run"])


def device_error(device: torch.device) -> str | None:
    """After some faults, a CUDA context serves no further work."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def is_lost(device: torch.device) -> bool:
    return device_error(device) is not None


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
