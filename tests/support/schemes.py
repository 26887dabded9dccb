"""What the tests of narrow weights share: the kinds of 4-bit weights, and random checkpoints."""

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
