"""One step of vLLM 0.26's three kinds of V4 attention over random caches, ours against FlashMLA.

A whole engine would also need TileLang, CuTe DSL and DeepGEMM. The argument is an empty folder.
"""

import json
import sys
from pathlib import Path

import torch
from on_gpu import do_without_deep_gemm
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import registry
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

import tilewright as tw
from tilewright.integrations.vllm_plugin import _loading, register

DEVICE = torch.device("cuda", 0)
QUERIES, LENGTHS = [1, 1, 40, 7], [1000, 130, 700, 7]  # Two decodes, a chunk and a whole prompt.
TOKENS, LONGEST, HEADS, TOP_K = sum(QUERIES), 1024, 16, 128
MODEL = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "sliding_window": 128,
    "index_topk": TOP_K,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": LONGEST,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 1, "original_max_position_embeddings": LONGEST},
}


def fill(cache, config):
    """Gives the layer random keys in shuffled pages. Returns a function that builds its step."""
    spec, batch = cache.get_kv_cache_spec(config), len(LENGTHS)
    dims, width, layout = (128, 132, "indexer") if spec.head_size == 132 else (512, 584, "v4")
    pages, page = batch * LONGEST // spec.block_size, spec.storage_block_size
    pool = torch.zeros(pages, spec.page_size_bytes, dtype=torch.uint8, device=DEVICE)
    cache.kv_cache = pool[:, : page * width].view(pages, page, width)
    keys, every = torch.randn(pages * page, dims), torch.arange(pages * page)
    tw.write_sparse_cache(
        keys.to(DEVICE), cache.kv_cache.unsqueeze(2), every.to(DEVICE), layout=layout
    )

    table = torch.randperm(pages).view(batch, -1)
    positions = torch.cat([torch.arange(n - m, n) for m, n in zip(QUERIES, LENGTHS, strict=True)])
    blocks = table[torch.repeat_interleave(torch.tensor(QUERIES)), positions // spec.block_size]
    starts, lengths = torch.tensor([0, *QUERIES]).cumsum(0).int(), torch.tensor(LENGTHS).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(DEVICE),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=batch,
        num_actual_tokens=TOKENS,
        max_query_len=max(QUERIES),
        max_seq_len=max(LENGTHS),
        block_table_tensor=table.int().to(DEVICE),
        slot_mapping=(blocks * spec.block_size + positions % spec.block_size).to(DEVICE),
        positions=positions.to(DEVICE),
    )
    return lambda: (
        cache.get_attn_backend()
        .get_builder_cls()(spec, [cache.prefix], config, DEVICE)
        .build(0, common)
    )


def check(layer, config):
    caches = [layer.swa_cache_layer, *[layer] * (layer.compress_ratio > 1)]
    builds = {cache.prefix: fill(cache, config) for cache in caches}
    theirs = {name: build() for name, build in builds.items()}
    _loading._adopt(layer, config.model_config)
    if layer.indexer is not None:
        builds[layer.indexer.k_cache.prefix] = fill(layer.indexer.k_cache, config)
    ours = {name: build() for name, build in builds.items()}
    for name, step in theirs.items():
        assert torch.equal(ours[name].slot_mapping, step.slot_mapping)

    layer.attn_sink.data[:HEADS].normal_(mean=3)
    q = 2 * torch.randn(TOKENS, layer.padded_heads, 512, dtype=torch.bfloat16, device=DEVICE)
    found, wanted = torch.zeros_like(q), torch.zeros_like(q)
    positions = torch.zeros(TOKENS, dtype=torch.int64, device=DEVICE)  # Neither reads them.
    with set_forward_context(ours, config):
        if layer.indexer is not None:
            index_q = torch.randn(TOKENS, 64, 128, device=DEVICE).to(torch.float8_e4m3fn)
            picks = layer.indexer.indexer_op(
                q, index_q, None, torch.randn(TOKENS, 64, device=DEVICE)
            )
            assert (picks[:2] >= 0).sum(1).tolist() == [TOP_K, LENGTHS[1] // 4]
        layer.forward_mqa(q, None, positions, found)
    with set_forward_context(theirs, config):
        type(layer).forward_mqa(layer, q, None, positions, wanted)
    torch.testing.assert_close(found[:, :HEADS], wanted[:, :HEADS], atol=2**-5, rtol=2**-6)
    print(f"A ratio of {layer.compress_ratio} agrees with FlashMLA.")


def main(folder):
    register()
    do_without_deep_gemm()
    registry._run_in_subprocess = lambda call: call()  # vLLM would import itself again.
    (folder / "config.json").write_text(json.dumps(MODEL))
    config = EngineArgs(
        str(folder),
        attention_backend="CUSTOM",
        dtype="bfloat16",
        kv_cache_dtype="fp8",
        block_size=256,
        max_model_len=LONGEST,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        skip_tokenizer_init=True,
        enforce_eager=True,
    ).create_engine_config()
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(DEVICE)
        picks = torch.zeros(64, TOP_K, dtype=torch.int32, device=DEVICE)
        for index in range(3):
            with DEVICE:
                layer = DeepseekV4FlashMLAAttention(config, f"layers.{index}.attn", picks)
            check(layer, config)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
