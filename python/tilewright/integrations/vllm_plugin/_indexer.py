"""DeepSeek's indexer, on `index_top_k`. vLLM projects its queries and rounds them to e4m3."""

import functools
import sys
from types import MethodType, ModuleType
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from tilewright.integrations.vllm_plugin import _operators
from tilewright.integrations.vllm_plugin._sparse_steps import adopt_cache
from tilewright.integrations.vllm_plugin._versions import INDEXERS, qualified_name


def refusal(indexer: Any) -> str | None:
    """The reason that we cannot take its place, if there is one."""
    if qualified_name(indexer) not in INDEXERS:
        return f"an indexer of class {type(indexer).__name__}"
    if indexer.indexer_op.use_fp4_cache:
        return "an fp4 cache of the indexer"
    if indexer.head_dim != 128 or indexer.n_head > 128:
        return f"an indexer with {indexer.n_head} heads of {indexer.head_dim}"
    return None


def adopt(layer: Any, config: Any) -> None:
    """Gives our kernel to the indexer of this attention layer."""
    op = layer.indexer.indexer_op
    op._forward_method = MethodType(_pick, op)
    adopt_cache(op.k_cache)
    if hasattr(module := sys.modules[type(layer).__module__], "sparse_attn_indexer"):
        _redirect(module)
    splitting = config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splitting and _operators.INDEXER not in splitting:
        splitting.append(_operators.INDEXER)


def _pick(op: Any, hidden_states: Tensor, q: Tensor, k: Tensor | None, weights: Tensor) -> Any:
    _operators.index_top_k(q, k, weights, op.topk_indices_buffer, op.k_cache.prefix)
    return op.topk_indices_buffer


@functools.cache
def _redirect(module: ModuleType) -> None:
    """vLLM's fused V3.2 layer goes round its indexer's module, and calls a function."""
    stock = module.sparse_attn_indexer

    def pick(*arguments: Any, **keywords: Any) -> Any:
        _, name, _, q, _, k, weights, *_, picks = arguments[:14]
        if not hasattr(get_forward_context().no_compile_layers[name], "has_sparse_steps"):
            return stock(*arguments, **keywords)
        return _operators.index_top_k(q, k, weights, picks, name)

    vars(module)["sparse_attn_indexer"] = pick
