"""Exact, fast attention for LLM inference. docs/api.md is the reference.

The calls, and torch with them, load on first use, so that the command line starts at once.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "OperatorChoice",
    "attention",
    "merge_attention",
    "paged_attention",
    "supported_operators",
    "varlen_attention",
    "write_kv_cache",
]

if TYPE_CHECKING:
    from tilewright._api import (
        OperatorChoice,
        attention,
        merge_attention,
        paged_attention,
        supported_operators,
        varlen_attention,
        write_kv_cache,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api = importlib.import_module("tilewright._api")
        globals().update({public: getattr(api, public) for public in __all__})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
