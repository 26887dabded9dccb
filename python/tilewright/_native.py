"""Opens the compiled library."""

from pathlib import Path

import torch  # noqa: F401 (first, so that the library shares torch's OpenMP runtime)
import tvm_ffi

import tilewright


def _find_prefix() -> Path:
    # An editable install keeps the sources and the built files in two folders of one package.
    for folder in map(Path, tilewright.__path__):
        if (folder / "lib" / "libtilewright_python.so").exists():
            return folder
    raise ImportError(
        f"tilewright at {tilewright.__path__[0]} has not been built: install it with pip"
    )


PREFIX = _find_prefix()
library = tvm_ffi.load_module(PREFIX / "lib" / "libtilewright_python.so")
