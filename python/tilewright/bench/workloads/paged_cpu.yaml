# The shapes of `tilewright bench paged` on a CPU. A request is [count, q_len, kv_len].
- {name: decode-8x2k, group: cpu, heads: 32, kv_heads: 8, dim: 128, requests: [[8, 1, 2048]]}
- {name: speculative, group: cpu, heads: 32, kv_heads: 8, dim: 128, requests: [[4, 4, 2048]]}
- {name: mixed-small, group: cpu, heads: 8, dim: 128, page: 128,
   requests: [[1, 1, 1328], [1, 5, 18], [1, 129, 463]]}
- {name: prefill-512, group: cpu, heads: 32, kv_heads: 8, dim: 128, requests: [[1, 512, 512]]}
- {name: decode-8x2k-fp8, group: cpu, heads: 32, kv_heads: 8, dim: 128, cache_dtype: e4m3,
   requests: [[8, 1, 2048]], versus: decode-8x2k}
- {name: decode-8x2k-page1, group: cpu, heads: 32, kv_heads: 8, dim: 128, page: 1,
   requests: [[8, 1, 2048]], versus: decode-8x2k}
- {name: mla-16, group: cpu, heads: 16, kv_heads: 1, dim: 576, value_dim: 512, pool: latent,
   page: 64, requests: [[8, 1, 2048]]}
