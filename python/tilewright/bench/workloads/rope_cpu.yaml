# The shapes of `tilewright bench rope` on a CPU.
- {name: small-1, group: cpu, tokens: 1, heads: 32, kv_heads: 8, dim: 128}
- {name: pairs-256, group: cpu, tokens: 256, heads: 32, kv_heads: 8, dim: 128, interleaved: true}
