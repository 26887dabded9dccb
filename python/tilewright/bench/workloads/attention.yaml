# The shapes of `tilewright bench attention` on a GPU.

# Those that `tilewright judge` times.
- {name: judge-1, group: judge, batch: 128, heads: 8, seq: 8192, dim: 64,
   dtype: fp16, std: 0.5, scale: 0.5}
- {name: judge-2, group: judge, batch: 128, heads: 8, seq: 4096, dim: 128,
   dtype: fp16, std: 0.5, scale: 0.5}
- {name: judge-3, group: judge, batch: 128, heads: 8, seq: 2048, dim: 256,
   dtype: fp16, std: 0.5, scale: 0.5}
- {name: judge-4, group: judge, batch: 128, heads: 8, seq: 2048, dim: 128, causal: true,
   dtype: fp16, std: 0.5, scale: 0.5}
- {name: judge-5, group: judge, batch: 128, heads: 8, seq: 1024, dim: 128, causal: true,
   dtype: fp16, std: 0.5, scale: 0.5}
- {name: judge-6, group: judge, batch: 128, heads: 8, seq: 1024, dim: 256, causal: true,
   dtype: fp16, std: 0.5, scale: 0.5}

# Prefill in Llama 3 8B, gpt-oss and Gemma; an image encoder; a video model.
- {name: llama-512, group: model, heads: 32, kv_heads: 8, seq: 512, dim: 128, causal: true}
- {name: llama-2k, group: model, heads: 32, kv_heads: 8, seq: 2048, dim: 128, causal: true}
- {name: llama-16k, group: model, heads: 32, kv_heads: 8, seq: 16384, dim: 128, causal: true}
- {name: gptoss-4k, group: model, batch: 2, heads: 64, kv_heads: 8, seq: 4096, dim: 64,
   causal: true}
- {name: gemma-8k, group: model, heads: 16, kv_heads: 8, seq: 8192, dim: 256, causal: true}
- {name: vit-729, group: model, batch: 64, heads: 16, seq: 729, dim: 72}
- {name: video-32k, group: model, heads: 12, seq: 32760, dim: 128}

# Masks and softcap, beside the plain call.
- {name: plain-4k, group: options, batch: 2, heads: 16, seq: 4096, dim: 128}
- {name: padding-4k, group: options, batch: 2, heads: 16, seq: 4096, dim: 128, padding: 16,
   versus: plain-4k}
- {name: softcap-4k, group: options, batch: 2, heads: 16, seq: 4096, dim: 128, softcap: 50,
   versus: plain-4k}
- {name: causal-16x1k, group: options, batch: 16, heads: 16, seq: 1024, dim: 128, causal: true}
- {name: documents-8k, group: options, batch: 2, heads: 16, seq: 8192, dim: 128, documents: 8,
   versus: causal-16x1k}
- {name: plain-16x1k, group: options, batch: 16, heads: 16, seq: 1024, dim: 128}
- {name: blocks-8k, group: options, batch: 2, heads: 16, seq: 8192, dim: 128, block_stride: 8,
   versus: plain-16x1k}
