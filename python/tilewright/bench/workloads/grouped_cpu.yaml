# The shapes of `tilewright bench grouped` on a CPU.
- {name: narrow-12-fp32, group: cpu, groups: 12, rows: 8192, n: 128, k: 512, dtype: fp32}
- {name: narrow-12, group: cpu, groups: 12, rows: 8192, n: 128, k: 512}
- {name: up-decode, group: cpu, groups: 16, rows: 32, n: 1536, k: 2048}
