# A few seconds on two CPU cores. Lengths above 128 make a kernel cross from tile to tile.
calls: 8
time_limit: 90

correctness:
  - {shape: [1, 1, 64, 64]}
  - {shape: [2, 3, 64, 64], causal: true}
  - {shape: [1, 1, 128, 128], causal: true}
  - {shape: [1, 2, 256, 64]}
  - {shape: [1, 1, 256, 64], dtype: bf16}
  - {shape: [1, 1, 256, 64], causal: true}
  - {shape: [1, 1, 128, 128]}
  - {shape: [1, 1, 512, 64], causal: true}

performance:
  - {shape: [1, 1, 256, 128]}
  - {shape: [1, 2, 256, 64], causal: true}
