# The shapes of `tilewright bench grouped` on a GPU.

# A narrow GEMM, then the experts of Qwen3-30B, Mixtral, DeepSeek-V3 and gpt-oss.
- {name: narrow-12, group: bf16, groups: 12, rows: 8192, n: 128, k: 512}
- {name: qwen3-up-decode, group: bf16, groups: 128, rows: 256, n: 1536, k: 2048}
- {name: qwen3-up-mid, group: bf16, groups: 128, rows: 4096, n: 1536, k: 2048}
- {name: qwen3-up-prefill, group: bf16, groups: 128, rows: 32768, n: 1536, k: 2048}
- {name: qwen3-down-prefill, group: bf16, groups: 128, rows: 32768, n: 2048, k: 768}
- {name: mixtral-up-decode, group: bf16, groups: 8, rows: 64, n: 28672, k: 4096}
- {name: mixtral-down-prefill, group: bf16, groups: 8, rows: 8192, n: 4096, k: 14336}
- {name: deepseek-up-prefill, group: bf16, groups: 32, rows: 16384, n: 4096, k: 7168}
- {name: gptoss-up-mid, group: bf16, groups: 32, rows: 2048, n: 5760, k: 2880}

# With a scale for each 1 x 128 block of a, and each 128 x 128 block of b.
- {name: narrow-12-fp8, group: fp8, groups: 12, rows: 8192, n: 128, k: 512, dtype: e4m3}
- {name: qwen3-up-decode-fp8, group: fp8, groups: 128, rows: 256, n: 1536, k: 2048, dtype: e4m3}
- {name: qwen3-up-mid-fp8, group: fp8, groups: 128, rows: 4096, n: 1536, k: 2048, dtype: e4m3}
- {name: qwen3-up-prefill-fp8, group: fp8, groups: 128, rows: 32768, n: 1536, k: 2048, dtype: e4m3}
- {name: qwen3-down-prefill-fp8, group: fp8, groups: 128, rows: 32768, n: 2048, k: 768, dtype: e4m3}
- {name: mixtral-up-decode-fp8, group: fp8, groups: 8, rows: 64, n: 28672, k: 4096, dtype: e4m3}
- {name: mixtral-down-prefill-fp8, group: fp8, groups: 8, rows: 8192, n: 4096, k: 14336,
   dtype: e4m3}
- {name: deepseek-up-prefill-fp8, group: fp8, groups: 32, rows: 16384, n: 4096, k: 7168,
   dtype: e4m3}
- {name: gptoss-up-mid-fp8, group: fp8, groups: 32, rows: 2048, n: 5760, k: 2880, dtype: e4m3}
