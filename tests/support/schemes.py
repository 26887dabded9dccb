"""What the tests of narrow weights share: their kinds, and random checkpoints."""

import pytest
import torch

from tilewright.testing import Scheme, random_checkpoint

SCHEMES = {
    "int4-32": Scheme("int4", 32, scale_dtype=torch.bfloat16),
    "int4-64-zeros": Scheme("int4", 64, zeros=True, scale_dtype=torch.float32),
    "int4-128": Scheme("int4", 128),
    "int4-32-zeros-shuffled": Scheme("int4", 32, zeros=True, shuffled=True),
    "int4-rows-zeros": Scheme("int4", -1, zeros=True),
    "mxfp4": Scheme("mxfp4"),
    "nvfp4": Scheme("nvfp4"),
}


def _bytes(dtype, scale, block=128):
    return {"b_dtype": dtype, "scales": (None, scale), "scale_block": block}


# All kinds of weights that go under a 16-bit input, as fields of Operands.
KINDS = {name: {"scheme": scheme} for name, scheme in SCHEMES.items()} | {
    "int4-128-zeros": {"scheme": Scheme("int4", 128, zeros=True, scale_dtype=torch.bfloat16)},
    "int8-line": _bytes(torch.int8, "line"),
    "int8-128": _bytes(torch.int8, "block"),
    "e4m3-line": _bytes(torch.float8_e4m3fn, "line"),
    "e4m3-128": _bytes(torch.float8_e4m3fn, "block"),
    "e4m3-32": _bytes(torch.float8_e4m3fn, "block", 32),
    "e5m2-tensor": _bytes(torch.float8_e5m2, "tensor"),
}

each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
# Between them, these have every tensor that packed weights may have.
FULLEST = ["int4-32-zeros-shuffled", "nvfp4"]
fullest_schemes = pytest.mark.parametrize("scheme", [SCHEMES[x] for x in FULLEST], ids=FULLEST)


def checkpoint(shape, scheme, device="cpu", seed=0):
    scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    return random_checkpoint(shape, scheme, torch.Generator(device).manual_seed(seed))


def depth(scheme, least):
    """The first K from `least` on that the scheme allows."""
    step = scheme.group_size(2)
    return -(-least // step) * step
