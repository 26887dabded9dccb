# The shapes of `tilewright bench moe` on a GPU: the expert layer of Qwen3-30B.
- {name: qwen3-1, group: bf16, tokens: 1, experts: 128, top_k: 8, hidden: 2048, width: 768}
- {name: qwen3-32, group: bf16, tokens: 32, experts: 128, top_k: 8, hidden: 2048, width: 768}
- {name: qwen3-512, group: bf16, tokens: 512, experts: 128, top_k: 8, hidden: 2048, width: 768}
- {name: qwen3-4096, group: bf16, tokens: 4096, experts: 128, top_k: 8, hidden: 2048, width: 768}

# With a scale for each 128 x 128 block of the weights.
- {name: qwen3-1-fp8, group: fp8, tokens: 1, experts: 128, top_k: 8, hidden: 2048,
   width: 768, dtype: e4m3, versus: qwen3-1}
- {name: qwen3-32-fp8, group: fp8, tokens: 32, experts: 128, top_k: 8, hidden: 2048,
   width: 768, dtype: e4m3, versus: qwen3-32}
- {name: qwen3-512-fp8, group: fp8, tokens: 512, experts: 128, top_k: 8, hidden: 2048,
   width: 768, dtype: e4m3, versus: qwen3-512}
- {name: qwen3-4096-fp8, group: fp8, tokens: 4096, experts: 128, top_k: 8, hidden: 2048,
   width: 768, dtype: e4m3, versus: qwen3-4096}

# The expert layer of gpt-oss-120b, in bf16 and as it is stored.
- {name: gptoss-32, group: mxfp4, tokens: 32, experts: 128, top_k: 4, hidden: 2880, width: 2880}
- {name: gptoss-4096, group: mxfp4, tokens: 4096, experts: 128, top_k: 4, hidden: 2880, width: 2880}
- {name: gptoss-32-mxfp4, group: mxfp4, tokens: 32, experts: 128, top_k: 4, hidden: 2880,
   width: 2880, weights: mxfp4, versus: gptoss-32}
- {name: gptoss-4096-mxfp4, group: mxfp4, tokens: 4096, experts: 128, top_k: 4, hidden: 2880,
   width: 2880, weights: mxfp4, versus: gptoss-4096}
