# The shapes of `tilewright bench route` on a CPU.
- {name: qwen3-1, group: cpu, tokens: 1, experts: 128, top_k: 8}
- {name: deepseek-256, group: cpu, tokens: 256, experts: 256, top_k: 8, scoring: sigmoid, bias: true, groups: 8, top_groups: 4}
