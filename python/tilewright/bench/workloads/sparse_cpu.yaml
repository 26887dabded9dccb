# The shapes of `tilewright bench sparse` on a CPU.
- {name: decode-v32, group: cpu, requests: 2, keys: 4096, heads: 128, layout: v3.2}
- {name: decode-v4, group: cpu, requests: 2, keys: 1024, heads: 64, top_k: 512, window: 128,
   layout: v4}
- {name: index-decode, group: cpu, indexer: true, requests: 2, keys: 8192, heads: 64,
   layout: indexer}
