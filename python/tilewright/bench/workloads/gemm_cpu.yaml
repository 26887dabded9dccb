# The shapes of `tilewright bench gemm` on a CPU.
- {name: square-1k-fp32, group: cpu, m: 1024, n: 1024, k: 1024, dtype: fp32}
- {name: square-1k, group: cpu, m: 1024, n: 1024, k: 1024}
- {name: qkv-1, group: cpu, m: 1, n: 6144, k: 4096}
- {name: out-16, group: cpu, m: 16, n: 4096, k: 4096}
- {name: qkv-1-int4, group: cpu-int4, m: 1, n: 6144, k: 4096, weights: int4, versus: qkv-1}
- {name: out-16-int4, group: cpu-int4, m: 16, n: 4096, k: 4096, weights: int4, versus: out-16}
