# The shapes of `tilewright bench append_attention` on a GPU: a layer of Llama 3 8B, Llama 3.2 1B and
# Qwen3-30B. Each request is [count, q_len, kv_len].
- {name: llama8b-1, group: decode, heads: 32, kv_heads: 8, dim: 128, requests: [[1, 1, 1024]]}
- {name: llama8b-8, group: decode, heads: 32, kv_heads: 8, dim: 128, requests: [[8, 1, 1024]]}
- {name: llama8b-32, group: decode, heads: 32, kv_heads: 8, dim: 128, requests: [[32, 1, 1024]]}
- {name: llama1b-1, group: decode, heads: 32, kv_heads: 8, dim: 64, requests: [[1, 1, 1024]]}
- {name: llama1b-8, group: decode, heads: 32, kv_heads: 8, dim: 64, requests: [[8, 1, 1024]]}
- {name: llama1b-32, group: decode, heads: 32, kv_heads: 8, dim: 64, requests: [[32, 1, 1024]]}
- {name: qwen3-1, group: decode, heads: 32, kv_heads: 4, dim: 128, norms: true, requests: [[1, 1, 1024]]}
- {name: qwen3-8, group: decode, heads: 32, kv_heads: 4, dim: 128, norms: true, requests: [[8, 1, 1024]]}
- {name: qwen3-32, group: decode, heads: 32, kv_heads: 4, dim: 128, norms: true, requests: [[32, 1, 1024]]}
- {name: llama8b-prefill, group: prefill, heads: 32, kv_heads: 8, dim: 128, requests: [[1, 4096, 4096]]}
- {name: qwen3-prefill, group: prefill, heads: 32, kv_heads: 4, dim: 128, norms: true, requests: [[1, 4096, 4096]]}
