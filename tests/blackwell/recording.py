"""Describes a call, and records the launch that the library makes for it."""

import json
import math
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Tensors are at made-up addresses, this far apart, by which they are found in the parameter.
SPACING = 0x1A5_C3B0_0000  # No run of flags or sizes in a parameter may look like an address.
# By torch's name: the number of the DType, the bytes of a value, and the verifier's name.
TYPES = {
    "int32": (2, 4, "s32"),
    "float16": (6, 2, "f16"),
    "bfloat16": (7, 2, "bf16"),
    "float32": (8, 4, "f32"),
}


@dataclass
class Tensor:
    dtype: str
    shape: tuple
    strides: tuple = ()
    """In elements. By default it is row-major."""
    values: tuple = ()
    """Only for a table that steers the kernel. All other values are unknowns."""

    def __post_init__(self):
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self.strides = self.strides or tuple(dense)

    @property
    def bytes(self):
        return TYPES[self.dtype][1]

    @property
    def byte_strides(self):
        return [stride * self.bytes for stride in self.strides]


@dataclass
class Case:
    call: str
    operator: str
    arguments: dict
    reference: str = ""
    """The body of a function of the input tensors. With none, the result is not checked."""
    processors: int = 1
    """Few SMs give each CTA several tiles, and little shared memory makes its ring wrap."""
    shared_memory: int = 227 * 1024
    votes: bool = True
    """Whether a softmax's probabilities fit their type, or the output must be rescaled."""
    first_cta_only: bool = False
    plain_softmax: bool = False
    """Whether plain_softmax.cu's kernel takes the launch."""

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def address(self, name):
        return SPACING * (list(self.tensors).index(name) + 1)


def split_kernels(files):
    """Each kernel's name, and a PTX module of that kernel alone."""
    kernels = {}
    for file in files:
        head, *entries = re.split(r"(?m)^(?=\.visible \.entry )", Path(file).read_text())
        kernels |= {re.search(r"\.entry (\w+)", entry)[1]: head + entry for entry in entries}
    return kernels


def record(recorder, case, kernels):
    """The tensor maps and the launch that the library makes for the case."""

    def word(name, value):
        if isinstance(value, Tensor):
            parts = (case.address(name), TYPES[value.dtype][0], len(value.shape))
            value = (*parts, *value.shape, *value.strides)
        return f"{name}={' '.join(map(str, value)) if isinstance(value, tuple) else value}"

    def run(parameter_bytes):
        settings = case.arguments | {
            "processors": case.processors,
            "shared_memory": case.shared_memory,
            "parameter_bytes": parameter_bytes,
        }
        words = [word(name, value) for name, value in settings.items()]
        lines = subprocess.check_output([recorder, case.call, case.operator, *words]).splitlines()
        *maps, launch = map(json.loads, lines)
        return maps, launch

    ptx = kernels[run(0)[1]["kernel"]]
    maps, launch = run(int(re.search(r"\.param .* \w+\[(\d+)\]", ptx)[1]))
    if case.first_cta_only:
        launch["grid"] = 1
    if case.plain_softmax:
        same_dim_and_type = re.match(r"\w+?(__half|__nv_bfloat16)", launch["kernel"])[0]
        (launch["kernel"],) = (k for k in kernels if re.match(f"{same_dim_and_type}.*Plain", k))
    return maps, launch
