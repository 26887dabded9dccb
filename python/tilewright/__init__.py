"""Exact, fast attention and GEMM for LLM inference. docs/api.md is the reference.

The calls, and torch with them, load on first use, so that the command line starts at once.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "OperatorChoice",
    "PackedWeights",
    "append_attention",
    "attention",
    "gemm",
    "gemm_quantize",
    "grouped_gemm",
    "index_top_k",
    "load_tuning",
    "merge_attention",
    "moe",
    "pack_weights",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "routed_moe",
    "sparse_attention",
    "supported_operators",
    "varlen_attention",
    "workspace_size",
    "write_kv_cache",
    "write_sparse_cache",
]

if TYPE_CHECKING:
    from tilewright._discovery import OperatorChoice, supported_operators, workspace_size
    from tilewright._native import load_tuning
    from tilewright._ops.append_attention import append_attention
    from tilewright._ops.attention import attention, paged_attention, varlen_attention
    from tilewright._ops.gemm import gemm, gemm_quantize, grouped_gemm
    from tilewright._ops.kv_cache import write_kv_cache
    from tilewright._ops.merge import merge_attention
    from tilewright._ops.moe import moe, routed_moe
    from tilewright._ops.quantize import quantize
    from tilewright._ops.rms_norm import rms_norm
    from tilewright._ops.rope import rope
    from tilewright._ops.route import route
    from tilewright._ops.sparse import index_top_k, sparse_attention, write_sparse_cache
    from tilewright._weights import PackedWeights, pack_weights
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        operations = pkgutil.iter_modules(importlib.import_module("tilewright._ops").__path__)
        others = ("_discovery", "_native", "_weights")
        for home in (*(f"_ops.{each.name}" for each in operations), *others):
            found = vars(importlib.import_module(f"tilewright.{home}"))
            globals().update({public: found[public] for public in __all__ if public in found})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
