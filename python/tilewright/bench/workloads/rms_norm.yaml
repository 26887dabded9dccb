# The shapes of `tilewright bench rms_norm` on a GPU: those of Llama 3 8B, and the heads of Qwen3.
- {name: llama-1, group: plain, rows: 1, width: 4096}
- {name: llama-64, group: plain, rows: 64, width: 4096}
- {name: llama-4096, group: plain, rows: 4096, width: 4096}
- {name: heads-4096, group: plain, rows: 131072, width: 128}
- {name: llama-1-add, group: residual, rows: 1, width: 4096, residual: true}
- {name: llama-64-add, group: residual, rows: 64, width: 4096, residual: true}
- {name: llama-4096-add, group: residual, rows: 4096, width: 4096, residual: true}
