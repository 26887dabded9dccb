# The shapes of `tilewright bench paged` on a GPU. A request is [count, q_len, kv_len].

# Steps of a serving engine.
- {name: decode-1x4k, group: serving, heads: 32, kv_heads: 8, dim: 128, requests: [[1, 1, 4096]]}
- {name: decode-1x128k, group: serving, heads: 32, kv_heads: 8, dim: 128,
   requests: [[1, 1, 131072]]}
- {name: decode-16x2k, group: serving, heads: 32, kv_heads: 8, dim: 128, requests: [[16, 1, 2048]]}
- {name: decode-64x4k, group: serving, heads: 32, kv_heads: 8, dim: 128, requests: [[64, 1, 4096]]}
- {name: decode-256x512, group: serving, heads: 32, kv_heads: 8, dim: 128,
   requests: [[256, 1, 512]]}
- {name: decode-tp8, group: serving, heads: 8, kv_heads: 1, dim: 128, requests: [[64, 1, 4096]]}
- {name: decode-skewed, group: serving, heads: 32, kv_heads: 8, dim: 128,
   requests: [[1, 1, 65536], [7, 1, 5000], [56, 1, 300]]}
- {name: speculative, group: serving, heads: 32, kv_heads: 8, dim: 128, requests: [[32, 4, 4096]]}
- {name: mixed-small, group: serving, heads: 8, kv_heads: 8, dim: 128, page: 128,
   requests: [[1, 1, 1328], [1, 5, 18], [1, 129, 463]]}
- {name: mixed-chunked, group: serving, heads: 32, kv_heads: 8, dim: 128,
   requests: [[63, 1, 4096], [1, 2048, 8192]]}
- {name: prefill-8x2k, group: serving, heads: 32, kv_heads: 8, dim: 128,
   requests: [[8, 2048, 2048]]}

# Other caches.
- {name: decode-64x4k-fp8, group: caches, heads: 32, kv_heads: 8, dim: 128, cache_dtype: e4m3,
   requests: [[64, 1, 4096]], versus: decode-64x4k}
- {name: decode-64x4k-page1, group: caches, heads: 32, kv_heads: 8, dim: 128, page: 1,
   requests: [[64, 1, 4096]], versus: decode-64x4k}
- {name: mixed-chunked-page1, group: caches, heads: 32, kv_heads: 8, dim: 128, page: 1,
   requests: [[63, 1, 4096], [1, 2048, 8192]], versus: mixed-chunked}

# Latent attention, where V is the first 512 columns of K.
- {name: mla-16, group: mla, heads: 16, kv_heads: 1, dim: 576, value_dim: 512, pool: latent,
   page: 64, requests: [[64, 1, 4096]]}
- {name: mla-128x2, group: mla, heads: 128, kv_heads: 1, dim: 576, value_dim: 512, pool: latent,
   page: 64, requests: [[64, 2, 4096]]}

# Work just beside the usual, each row after its plain twin.
- {name: mla-64x4k, group: options, heads: 16, kv_heads: 1, dim: 576, value_dim: 512, pool: latent,
   page: 64, requests: [[64, 1, 4096]]}
- {name: mla-64x4k-fp8, group: options, heads: 16, kv_heads: 1, dim: 576, value_dim: 512,
   pool: latent, page: 64, requests: [[64, 1, 4096]], cache_dtype: e4m3, scaled: true,
   versus: mla-64x4k}
- {name: mla-1x32k, group: options, heads: 128, kv_heads: 1, dim: 576, value_dim: 512, pool: latent,
   page: 64, requests: [[1, 1, 32768]]}
- {name: mla-1x32k-fp8, group: options, heads: 128, kv_heads: 1, dim: 576, value_dim: 512,
   pool: latent, page: 64, requests: [[1, 1, 32768]], cache_dtype: e4m3, scaled: true,
   versus: mla-1x32k}
- {name: prefill-2x8k, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[2, 8192, 8192]]}
- {name: prefill-2x8k-fp8, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[2, 8192, 8192]], cache_dtype: e4m3, scaled: true, versus: prefill-2x8k}
- {name: prefill-2x8k-fp8-queries, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[2, 8192, 8192]], dtype: e4m3, scaled: true, versus: prefill-2x8k}
- {name: decode-d64, group: options, heads: 64, kv_heads: 8, dim: 64, requests: [[64, 1, 4096]]}
- {name: decode-d64-fp8, group: options, heads: 64, kv_heads: 8, dim: 64, requests: [[64, 1, 4096]],
   cache_dtype: e4m3, scaled: true, versus: decode-d64}
- {name: decode-short, group: options, heads: 32, kv_heads: 8, dim: 128, requests: [[256, 1, 512]]}
- {name: decode-short-fp8, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[256, 1, 512]], cache_dtype: e4m3, scaled: true, versus: decode-short}
- {name: decode-1x32k, group: options, heads: 32, kv_heads: 8, dim: 128, requests: [[1, 1, 32768]]}
- {name: decode-1x32k-portable, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[1, 1, 32768]], backend: portable, versus: decode-1x32k}
- {name: decode-64x16k, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[64, 1, 16640]]}
- {name: decode-64x16k-shared, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[64, 1, 16640]], prefix: 16384, versus: decode-64x16k}
- {name: draft-32x16, group: options, heads: 32, kv_heads: 8, dim: 128, requests: [[32, 16, 4096]]}
- {name: draft-32x16-tree, group: options, heads: 32, kv_heads: 8, dim: 128,
   requests: [[32, 16, 4096]], tree: true, versus: draft-32x16}
