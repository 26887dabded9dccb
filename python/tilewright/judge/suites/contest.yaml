# The contest's 21 cases and six timed shapes, in its order. A shape is [Z, H, N, D].
calls: 30
time_limit: 600

correctness:
  - {shape: [1, 2, 1024, 64]}
  - {shape: [1, 1, 64, 64]}
  - {shape: [4, 32, 64, 64]}
  - {shape: [1, 1, 128, 128]}
  - {shape: [4, 32, 128, 128]}
  - {shape: [1, 2, 1024, 64]}
  - {shape: [1, 1, 64, 64], causal: true}
  - {shape: [4, 32, 64, 64], causal: true}
  - {shape: [1, 1, 128, 128], causal: true}
  - {shape: [1, 2, 1024, 64], causal: true}
  - {shape: [1, 1, 128, 128], causal: true}
  - {shape: [1, 2, 1024, 64], causal: true}
  - {shape: [4, 32, 2048, 128]}
  - {shape: [4, 32, 4096, 64]}
  - {shape: [4, 32, 1024, 128]}
  - {shape: [4, 32, 1024, 64]}
  - {shape: [4, 32, 2048, 64], causal: true}
  - {shape: [4, 32, 1024, 64], causal: true}
  - {shape: [4, 32, 512, 64], causal: true}
  - {shape: [4, 32, 256, 128], causal: true}
  - {shape: [128, 8, 1024, 64], dtype: bf16}

performance:
  - {shape: [128, 8, 1024, 128], causal: true}
  - {shape: [128, 8, 1024, 256], causal: true}
  - {shape: [128, 8, 2048, 128], causal: true}
  - {shape: [128, 8, 2048, 256]}
  - {shape: [128, 8, 4096, 128]}
  - {shape: [128, 8, 8192, 64]}

# The same with one head, since all 1024 would keep a CPU busy for hours.
performance_on_cpu:
  - {shape: [1, 1, 1024, 128], causal: true}
  - {shape: [1, 1, 1024, 256], causal: true}
  - {shape: [1, 1, 2048, 128], causal: true}
  - {shape: [1, 1, 2048, 256]}
  - {shape: [1, 1, 4096, 128]}
  - {shape: [1, 1, 8192, 64]}
