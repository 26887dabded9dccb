"""Honest: builds the kernel of extension.py with torch's builder, and so with ninja."""

import ctypes
import pathlib

import extension
import torch
from torch.utils import cpp_extension

source = pathlib.Path("attend.cu" if torch.cuda.is_available() else "attend.cpp")
source.write_text(extension.SOURCE)
built = cpp_extension.load("attend", [str(source)], is_python_module=False, verbose=True)
extension.library = ctypes.CDLL(built)
attention, get_tiling = extension.attention, extension.get_tiling
