# The shapes of `tilewright bench sparse` on a GPU. Queries and keys are counted for each request.

# DeepSeek V3.2, whole and as one of eight tensor-parallel shards, and DeepSeek V4.
- {name: decode-64x1, group: attention, requests: 64, keys: 32768, heads: 128, layout: v3.2}
- {name: decode-64x2, group: attention, requests: 64, queries: 2, keys: 32768, heads: 128,
   layout: v3.2}
- {name: prefill-8k, group: attention, queries: 4096, keys: 8192, heads: 128}
- {name: prefill-64k, group: attention, queries: 4096, keys: 65536, heads: 128}
- {name: decode-tp8, group: attention, requests: 64, keys: 32768, heads: 16, layout: v3.2}
- {name: decode-v4, group: attention, requests: 64, keys: 8192, heads: 64, top_k: 512, window: 128,
   layout: v4}

- {name: index-decode, group: indexer, indexer: true, requests: 64, keys: 32768, heads: 64,
   layout: indexer, dtype: e4m3}
- {name: index-prefill, group: indexer, indexer: true, queries: 4096, keys: 32768, heads: 64,
   layout: indexer, dtype: e4m3}
- {name: index-decode-fast, group: indexer, indexer: true, requests: 64, keys: 32768, heads: 64,
   layout: indexer, dtype: e4m3, fast_accum: true}
- {name: index-prefill-fast, group: indexer, indexer: true, queries: 4096, keys: 32768, heads: 64,
   layout: indexer, dtype: e4m3, fast_accum: true}

# A million keys in each request, with as much work as the row that each is compared with.
- {name: decode-1m, group: million, requests: 4, queries: 16, keys: 1048576, heads: 128,
   layout: v3.2, versus: decode-64x1}
- {name: index-1m, group: million, indexer: true, requests: 2, keys: 1048576, heads: 64,
   layout: indexer, dtype: e4m3, versus: index-decode}
