"""Notes each call of our kernels, as a line of a file for each process in $KERNEL_CALLS."""

import functools
import os
from pathlib import Path

import tilewright as tw
from tilewright import _torch_ops

WATCHED = (
    *("gemm", "gemm_quantize", "quantize", "rms_norm", "rope", "route", "moe", "routed_moe"),
    *("append_attention", "paged_attention", "varlen_attention", "write_kv_cache"),
    *("sparse_attention", "index_top_k", "write_sparse_cache"),
)


def narrow_form(arguments):
    """Such as ":int4", for a product with packed weights."""
    for weights in arguments[1:3]:
        if isinstance(weights, tw.PackedWeights):
            return f":{weights.format}"
    return ""


def noted(name, call):
    def noting(*arguments, **keywords):
        if folder := os.environ.get("KERNEL_CALLS"):
            with Path(folder, f"{os.getpid()}.calls").open("a") as file:
                print(name + narrow_form(arguments), file=file)
        return call(*arguments, **keywords)

    return noting


@functools.cache
def start():
    calls = {name: getattr(tw, name) for name in WATCHED}
    for name, call in calls.items():
        setattr(tw, name, noted(name, call))
    # A call that goes round by torch's dispatcher fills `out` by a copy, which is one more kernel.
    _torch_ops.call = noted("dispatcher", _torch_ops.call)
