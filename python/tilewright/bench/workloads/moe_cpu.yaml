# The shapes of `tilewright bench moe` on a CPU.
- {name: small-1, group: cpu, tokens: 1, experts: 16, top_k: 4, hidden: 1024, width: 384}
- {name: small-128, group: cpu, tokens: 128, experts: 16, top_k: 4, hidden: 1024, width: 384}
- {name: small-128-fp32, group: cpu, tokens: 128, experts: 16, top_k: 4, hidden: 1024, width: 384,
   dtype: fp32}
