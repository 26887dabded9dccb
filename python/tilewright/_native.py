"""Opens the compiled library."""

from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401 (first, so that the library shares torch's OpenMP runtime)

import tilewright
from tilewright.tune.loading import load_from_environment


def _find_prefix() -> Path:
    # An editable install keeps the sources and the built files in two folders of one package.
    for folder in map(Path, tilewright.__path__):
        if (folder / "lib" / "libtilewright_python.so").exists():
            return folder
    raise ImportError(
        f"tilewright at {tilewright.__path__[0]} has not been built: install it with pip"
    )


def _load(path: Path) -> ModuleType:
    name = "tilewright.library"
    loader = ExtensionFileLoader(name, str(path))
    return module_from_spec(ModuleSpec(name, loader, origin=str(path)))


PREFIX = _find_prefix()
library = _load(PREFIX / "lib" / "libtilewright_python.so")

load_from_environment()
