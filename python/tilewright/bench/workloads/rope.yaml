# The shapes of `tilewright bench rope` on a GPU: the heads of Llama 3 8B, in both layouts of pairs.
- {name: llama-1, group: halves, tokens: 1, heads: 32, kv_heads: 8, dim: 128}
- {name: llama-64, group: halves, tokens: 64, heads: 32, kv_heads: 8, dim: 128}
- {name: llama-4096, group: halves, tokens: 4096, heads: 32, kv_heads: 8, dim: 128}
- {name: pairs-1, group: interleaved, tokens: 1, heads: 32, kv_heads: 8, dim: 128, interleaved: true}
- {name: pairs-4096, group: interleaved, tokens: 4096, heads: 32, kv_heads: 8, dim: 128, interleaved: true}
