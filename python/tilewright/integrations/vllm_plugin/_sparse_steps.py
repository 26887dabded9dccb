"""What a step tells DeepSeek's sparse layers about each of their caches."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla import sparse_utils

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.vllm_plugin._versions import tokens_per_key


@dataclass
class SparseStep:
    """vLLM's own code reads the fields down to `slot_mapping`."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    max_seq_len: int
    block_size: int
    query_start_loc: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    requests: Tensor
    """Each token's row of the table."""
    visible: Tensor
    """How many keys each token may see. It is 0 for padding."""
    picked: Tensor
    """How many of them the indexer keeps."""
    page: int
    """The keys in a page, which stand for `block_size` tokens."""
    pages: int | None
    """Of the longest request, if the host knows it."""
    window: Tensor | None = None
    """The slots of each token's window, in a cache that has one."""

    # To vLLM all tokens are decodes, so that it absorbs the projections of all.
    num_prefills: ClassVar = 0
    num_prefill_tokens: ClassVar = 0
    prefill: ClassVar = None
    shardq: ClassVar = None

    def table(self) -> Tensor:
        """Work is sized by its width, which only a graph must keep for later lengths."""
        capturing = self.block_table.is_cuda and torch.cuda.is_current_stream_capturing()
        return self.block_table[:, : None if capturing else self.pages]

    def slots(self, keys: Tensor) -> Tensor:
        """From each token's positions [T,k] in its request. -1 stays."""
        slots: Tensor = sparse_utils.triton_convert_req_index_to_global_index(
            self.requests,
            self.block_table,
            keys,
            BLOCK_SIZE=self.page,
            NUM_TOPK_TOKENS=keys.shape[1],
            BLOCK_N=math.gcd(keys.shape[1], 128),
        )
        return slots


class SparseBuilder(AttentionMetadataBuilder):
    """It fills the same tensors in every step, as a graph keeps their addresses."""

    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._ratio = tokens_per_key(kv_cache_spec)
        self._top_k = vllm_config.model_config.hf_text_config.index_topk
        self._tokens = torch.arange(most, dtype=torch.int32, device=device)
        self._counts = [torch.zeros_like(self._tokens) for _ in range(3)]
        self._slots = torch.empty(most, dtype=torch.int64, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseStep:
        given, block = common_attn_metadata, self.kv_cache_spec.block_size
        if given.causal is not True:
            raise UnsupportedError("tilewright's sparse attention in vLLM is causal")
        count, batch = given.num_actual_tokens, given.num_reqs
        tokens, ends = self._tokens[:count], given.query_start_loc[1 : batch + 1]
        requests, visible, picked = (each[:count] for each in self._counts)
        torch.searchsorted(ends[:-1], tokens, right=True, out_int32=True, out=requests)
        seen = (given.seq_lens[:batch] - ends + 1)[requests] + tokens
        seen = seen.clamp_(min=0).mul_(tokens < ends[-1])
        torch.floor_divide(seen, self._ratio, out=visible)
        torch.clamp(visible, max=self._top_k, out=picked)
        # A drafter lengthens requests without telling the host.
        knows_lengths = self.vllm_config.speculative_config is None
        return SparseStep(
            num_actual_tokens=count,
            num_decodes=batch,
            num_decode_tokens=count,
            max_seq_len=given.max_seq_len,
            block_size=block,
            query_start_loc=given.query_start_loc[: batch + 1],
            block_table=given.block_table_tensor[:batch],
            slot_mapping=self._slots_of_keys(given.slot_mapping),
            requests=requests,
            visible=visible,
            picked=picked,
            page=block // self._ratio,
            pages=max(1, -(-given.max_seq_len // block)) if knows_lengths else None,
        )

    def _slots_of_keys(self, slots: Tensor) -> Tensor:
        """The last token of a group stores its key, and the others get -1."""
        if self._ratio == 1:
            return slots
        ends_group = slots % self._ratio == self._ratio - 1
        # A graph may read more of them than this step has.
        return self._slots.fill_(-1)[: len(slots)].copy_(
            (slots // self._ratio).where(ends_group, -1)
        )


@functools.cache
def _backend_with(stock: Any, builder: type) -> type:
    methods = {
        "get_name": staticmethod(lambda: "CUSTOM"),
        "get_builder_cls": staticmethod(lambda: builder),
    }
    return type(stock.__name__, (stock,), {"__module__": __name__, **methods})


def adopt_cache(layer: Any, builder: type = SparseBuilder) -> None:
    """The cache keeps vLLM's layout and page size, and gets our steps."""
    backend = _backend_with(layer.get_attn_backend(), builder)
    layer.get_attn_backend = lambda: backend
    layer.has_sparse_steps = True
