# The shapes of `tilewright bench route` on a GPU: the routers of Qwen3-30B and DeepSeek-V3.
- {name: qwen3-1, group: softmax, tokens: 1, experts: 128, top_k: 8}
- {name: qwen3-64, group: softmax, tokens: 64, experts: 128, top_k: 8}
- {name: qwen3-4096, group: softmax, tokens: 4096, experts: 128, top_k: 8}
- {name: deepseek-1, group: grouped, tokens: 1, experts: 256, top_k: 8, scoring: sigmoid, bias: true, groups: 8, top_groups: 4}
- {name: deepseek-4096, group: grouped, tokens: 4096, experts: 256, top_k: 8, scoring: sigmoid, bias: true, groups: 8, top_groups: 4}
