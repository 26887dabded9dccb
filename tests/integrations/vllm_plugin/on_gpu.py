"""A process with one engine on the GPU, compiled and with CUDA graphs, as a server's is.

Its arguments are a checkpoint's folder, and any further options as JSON. It reads prompts.json in
the folder, and writes answers.pickle.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import registry

from tilewright.integrations.vllm_plugin import register

OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.01,
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4]},
}


def scores(queries, keys, weights, *_, **__):
    (q, _), (k, scale) = queries, keys
    return (q.float() @ (k.float() * scale.view(-1, 1)).T).relu().mul(weights[..., None]).sum(1)


def paged_scores(queries, cache, weights, lengths, table, *_, **__):
    rows, end = [], cache.shape[1] * 128
    for q, w, pages in zip(
        queries[0], weights.chunk(len(table)), cache.flatten(1)[table], strict=True
    ):
        k = pages[:, :end].reshape(-1, 128).view(torch.float8_e4m3fn)
        rows.append(scores((q, None), (k, pages[:, end:].flatten().view(torch.float32)), w))
    return torch.cat(rows)


def do_without_deep_gemm():
    """vLLM builds no indexer without it, and its own indexer gets its scores from it."""
    if not sparse_attn_indexer.has_deep_gemm():
        sparse_attn_indexer.has_deep_gemm = lambda: True
        sparse_attn_indexer.fp8_fp4_mqa_logits = scores
        sparse_attn_indexer.fp8_fp4_paged_mqa_logits = paged_scores


def main(folder, options="{}"):
    register()
    do_without_deep_gemm()
    registry._run_in_subprocess = lambda call: call()  # vLLM would import itself again.
    prompts = [{"prompt_token_ids": x} for x in json.loads((folder / "prompts.json").read_text())]
    greedy = SamplingParams(
        temperature=0, max_tokens=16, logprobs=0, ignore_eos=True, detokenize=False
    )
    answers = LLM(str(folder), **OPTIONS | json.loads(options)).generate(
        prompts, greedy, use_tqdm=False
    )
    (folder / "answers.pickle").write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
