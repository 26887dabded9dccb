# The shapes of `tilewright bench rms_norm` on a CPU.
- {name: small-1, group: cpu, rows: 1, width: 4096}
- {name: small-256-add, group: cpu, rows: 256, width: 4096, residual: true}
