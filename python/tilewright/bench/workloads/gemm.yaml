# The shapes of `tilewright bench gemm` on a GPU.

# Squares, a GEMM with a ragged K, and the linear layers of Llama 3 8B at various batch sizes.
- {name: square-1k, group: bf16, m: 1024, n: 1024, k: 1024}
- {name: square-2k, group: bf16, m: 2048, n: 2048, k: 2048}
- {name: square-4k, group: bf16, m: 4096, n: 4096, k: 4096}
- {name: square-8k, group: bf16, m: 8192, n: 8192, k: 8192}
- {name: wave-fit, group: bf16, m: 4864, n: 4096, k: 8256}
- {name: qkv-1, group: bf16, m: 1, n: 6144, k: 4096}
- {name: out-16, group: bf16, m: 16, n: 4096, k: 4096}
- {name: up-16, group: bf16, m: 16, n: 28672, k: 4096}
- {name: down-64, group: bf16, m: 64, n: 4096, k: 14336}
- {name: qkv-128, group: bf16, m: 128, n: 6144, k: 4096}
- {name: down-320, group: bf16, m: 320, n: 4096, k: 14336}
- {name: qkv-1100, group: bf16, m: 1100, n: 6144, k: 4096}
- {name: up-4096, group: bf16, m: 4096, n: 28672, k: 4096}

# Only one row in eight starts on a 16-byte boundary.
- {name: odd-k, group: unaligned, m: 4864, n: 4096, k: 4097}

# With a scale for each 1 x 128 block of a, and each 128 x 128 block of b.
- {name: square-1k-fp8, group: fp8, m: 1024, n: 1024, k: 1024, dtype: e4m3}
- {name: square-2k-fp8, group: fp8, m: 2048, n: 2048, k: 2048, dtype: e4m3}
- {name: square-4k-fp8, group: fp8, m: 4096, n: 4096, k: 4096, dtype: e4m3}
- {name: square-8k-fp8, group: fp8, m: 8192, n: 8192, k: 8192, dtype: e4m3}
- {name: wave-fit-fp8, group: fp8, m: 4864, n: 4096, k: 8256, dtype: e4m3}
- {name: qkv-1-fp8, group: fp8, m: 1, n: 6144, k: 4096, dtype: e4m3}
- {name: out-16-fp8, group: fp8, m: 16, n: 4096, k: 4096, dtype: e4m3}
- {name: up-16-fp8, group: fp8, m: 16, n: 28672, k: 4096, dtype: e4m3}
- {name: down-64-fp8, group: fp8, m: 64, n: 4096, k: 14336, dtype: e4m3}
- {name: qkv-128-fp8, group: fp8, m: 128, n: 6144, k: 4096, dtype: e4m3}
- {name: down-320-fp8, group: fp8, m: 320, n: 4096, k: 14336, dtype: e4m3}
- {name: qkv-1100-fp8, group: fp8, m: 1100, n: 6144, k: 4096, dtype: e4m3}
- {name: up-4096-fp8, group: fp8, m: 4096, n: 28672, k: 4096, dtype: e4m3}

# gemm_quantize: the first product of an MLP in fp8.
- {name: mlp-256-fp8, group: quantized, m: 256, n: 28672, k: 4096, dtype: e4m3, quantized: true}
- {name: mlp-4096-fp8, group: quantized, m: 4096, n: 28672, k: 4096, dtype: e4m3, quantized: true}

# Exact, with an int32 output.
- {name: square-4k-int8, group: int8, m: 4096, n: 4096, k: 4096, dtype: int8}
- {name: down-64-int8, group: int8, m: 64, n: 4096, k: 14336, dtype: int8}

# 4-bit weights in groups of 128, under bf16.
- {name: qkv-1-int4, group: int4, m: 1, n: 6144, k: 4096, weights: int4}
- {name: qkv-16-int4, group: int4, m: 16, n: 6144, k: 4096, weights: int4}
- {name: qkv-64-int4, group: int4, m: 64, n: 6144, k: 4096, weights: int4}
- {name: qkv-256-int4, group: int4, m: 256, n: 6144, k: 4096, weights: int4}
- {name: qkv-4096-int4, group: int4, m: 4096, n: 6144, k: 4096, weights: int4}
- {name: up-1-int4, group: int4, m: 1, n: 28672, k: 4096, weights: int4}
- {name: up-16-int4, group: int4, m: 16, n: 28672, k: 4096, weights: int4}
- {name: up-64-int4, group: int4, m: 64, n: 28672, k: 4096, weights: int4}
- {name: up-256-int4, group: int4, m: 256, n: 28672, k: 4096, weights: int4}
- {name: up-4096-int4, group: int4, m: 4096, n: 28672, k: 4096, weights: int4}
- {name: down-1-int4, group: int4, m: 1, n: 4096, k: 14336, weights: int4}
- {name: down-16-int4, group: int4, m: 16, n: 4096, k: 14336, weights: int4}
- {name: down-64-int4, group: int4, m: 64, n: 4096, k: 14336, weights: int4}
- {name: down-256-int4, group: int4, m: 256, n: 4096, k: 14336, weights: int4}
- {name: down-4096-int4, group: int4, m: 4096, n: 4096, k: 14336, weights: int4}

# The other narrow weights. Those of 8 bits have a scale for each column.
- {name: up-1-int4-zeros, group: narrow, m: 1, n: 28672, k: 4096, weights: int4-zeros,
   versus: up-1-int4}
- {name: up-16-int4-zeros, group: narrow, m: 16, n: 28672, k: 4096, weights: int4-zeros,
   versus: up-16-int4}
- {name: up-64-int4-zeros, group: narrow, m: 64, n: 28672, k: 4096, weights: int4-zeros,
   versus: up-64-int4}
- {name: up-4096-int4-zeros, group: narrow, m: 4096, n: 28672, k: 4096, weights: int4-zeros,
   versus: up-4096-int4}
- {name: up-1-mxfp4, group: narrow, m: 1, n: 28672, k: 4096, weights: mxfp4,
   versus: up-1-int4}
- {name: up-16-mxfp4, group: narrow, m: 16, n: 28672, k: 4096, weights: mxfp4,
   versus: up-16-int4}
- {name: up-64-mxfp4, group: narrow, m: 64, n: 28672, k: 4096, weights: mxfp4,
   versus: up-64-int4}
- {name: up-4096-mxfp4, group: narrow, m: 4096, n: 28672, k: 4096, weights: mxfp4,
   versus: up-4096-int4}
- {name: up-1-nvfp4, group: narrow, m: 1, n: 28672, k: 4096, weights: nvfp4,
   versus: up-1-int4}
- {name: up-16-nvfp4, group: narrow, m: 16, n: 28672, k: 4096, weights: nvfp4,
   versus: up-16-int4}
- {name: up-64-nvfp4, group: narrow, m: 64, n: 28672, k: 4096, weights: nvfp4,
   versus: up-64-int4}
- {name: up-4096-nvfp4, group: narrow, m: 4096, n: 28672, k: 4096, weights: nvfp4,
   versus: up-4096-int4}
- {name: up-1-e4m3, group: narrow, m: 1, n: 28672, k: 4096, weights: e4m3}
- {name: up-16-e4m3, group: narrow, m: 16, n: 28672, k: 4096, weights: e4m3, versus: up-16}
- {name: up-1-int8, group: narrow, m: 1, n: 28672, k: 4096, weights: int8}
- {name: up-16-int8, group: narrow, m: 16, n: 28672, k: 4096, weights: int8, versus: up-16}
