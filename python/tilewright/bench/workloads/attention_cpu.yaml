# The shapes of `tilewright bench attention` on a CPU.
- {name: 2k-fp32, group: cpu, heads: 8, seq: 2048, dim: 128, dtype: fp32}
- {name: 2k-bf16, group: cpu, heads: 8, seq: 2048, dim: 128}
- {name: llama-512, group: cpu, heads: 32, kv_heads: 8, seq: 512, dim: 128, causal: true}
- {name: gpt2-1k, group: cpu, heads: 12, seq: 1024, dim: 64, causal: true, dtype: fp32}
- {name: vit-729, group: cpu, heads: 16, seq: 729, dim: 72, dtype: fp32}
- {name: decode-4x4k, group: cpu, batch: 4, heads: 32, kv_heads: 8, seq: 1, kv_seq: 4096, dim: 128}
