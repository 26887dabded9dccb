"""What a confined entry gets of the grader's machine: its software, and the settings for it."""

import importlib.util
import os
import re
import shutil
import site
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_SYSTEM = "/bin /sbin /lib /lib32 /lib64 /nix/store /proc /sys"
_PARTS_OF_A_PREFIX = "bin include lib lib64 libexec pyvenv.cfg"
_COMPILERS = "cc c++ gcc g++ clang clang++ nvcc"
_OTHER_TOOLS = "as ld ninja cmake make"
#: The variables that list folders or files which an entry needs.
_SEARCH_PATHS = """
    LD_LIBRARY_PATH LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH TRITON_PTXAS_PATH
    TILEWRIGHT_TUNING
"""
_SETTING = re.compile(
    r"""PATH | LANG | LC_\w+ | TZ | USER | LOGNAME | CC | CXX | (C|CXX|LD)FLAGS | MAX_JOBS
      | PYTHON(HOME|NOUSERSITE|UTF8|IOENCODING)
      | (CUDA|CUBLAS|CUDNN|NVCC|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|OMP|MKL|OPENBLAS)_\w+""",
    re.VERBOSE,
)
# Without these, caches fall back to the home and temporary folders, which are scratch.
_SECRET_OR_CACHE = re.compile(
    "KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_DIR$|CACHE_PATH|^(TRITON|TORCH)_HOME$"
)


def settings() -> dict[str, str]:
    """The environment variables that steer compilers and libraries. Others may hold secrets."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _SEARCH_PATHS.split()
        or (_SETTING.fullmatch(name) and not _SECRET_OR_CACHE.search(name))
    }
    # The environment's own ninja comes before any shim, which would need the grader's home.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return kept | {"PATH": path, "PYTHONUSERBASE": site.getuserbase()}


def readable(private: Collection[Path], packages: Iterable[str]) -> list[Path]:
    """The system, the compilers, the Python environment and `packages`, less what is private.

    Software inside a private folder, such as a virtual environment at home, is still readable.
    """
    roots = [*map(Path, _SYSTEM.split()), *_public_part(Path("/etc")), *_loaded_library_folders()]
    prefixes = [Path(name) for name in ("/usr", "/usr/local", sys.prefix, sys.base_prefix)]
    prefixes += [
        Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ
    ]
    compilers = [*_COMPILERS.split(), os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")]
    prefixes += [tool.parent.parent for tool in _find(compilers) if tool.parent.name == "bin"]
    for prefix in prefixes:
        roots += [prefix, *(prefix / part for part in _PARTS_OF_A_PREFIX.split())]
    roots += _find([sys.executable, *compilers, *_OTHER_TOOLS.split()])
    for name in _SEARCH_PATHS.split():
        roots += map(Path, os.environ.get(name, "").split(os.pathsep))
    roots += map(Path, sys.path)
    for folder in _package_folders(packages):  # An editable install may link to its build.
        roots += [folder, *(child for child in folder.iterdir() if child.is_symlink())]
    resolved = {Path(os.path.realpath(root)) for root in roots} - {Path("/")}
    return sorted({part for root in resolved for part in _without(root, private)})


def import_path(private: Collection[Path]) -> list[Path]:
    """This process's `sys.path`, less private folders such as the one that `python -m` adds."""
    ours = {folder.resolve().parent for folder in _package_folders(["tilewright"])}
    paths = [Path(name).resolve() for name in sys.path]
    return [path for path in paths if path in ours or path not in private]


def _without(root: Path, private: Collection[Path]) -> Iterator[Path]:
    """Landlock only grants, so a folder that holds something private is granted child by child."""
    inside = [path for path in private if path.is_relative_to(root)]
    if not inside:
        yield root
    elif root not in inside:
        for child in root.glob("*"):
            if not child.is_symlink():
                yield from _without(child, inside)


def _public_part(folder: Path) -> Iterator[Path]:
    """The files that every user may read: root's entry would otherwise get /etc/shadow."""
    for child in folder.glob("*"):
        mode = child.lstat().st_mode
        if mode & stat.S_IROTH and stat.S_ISDIR(mode):
            yield from _public_part(child)
        elif mode & stat.S_IROTH and stat.S_ISREG(mode):
            yield child


def _loaded_library_folders() -> set[Path]:
    """Where this process found its libraries, the device's driver among them."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return {Path(name) for name in re.findall(r" (/.*)/[^/\n]+\.so[.\d]*$", maps, re.MULTILINE)}


def _find(programs: Iterable[str]) -> list[Path]:
    return [Path(path).resolve() for name in programs if (path := shutil.which(name))]


def _package_folders(names: Iterable[str]) -> Iterator[Path]:
    for spec in filter(None, map(importlib.util.find_spec, names)):
        yield from filter(Path.is_dir, map(Path, spec.submodule_search_locations or ()))
