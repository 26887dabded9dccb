# The shapes of `tilewright bench append_attention` on a CPU.
- {name: small-decode, group: cpu, heads: 8, kv_heads: 2, dim: 64, requests: [[4, 1, 512]]}
- {name: small-prefill, group: cpu, heads: 8, kv_heads: 2, dim: 64, norms: true, requests: [[1, 128, 128]]}
