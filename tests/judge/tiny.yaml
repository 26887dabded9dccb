# The least that exercises each step of the judge.
calls: 4
time_limit: 3600  # Out of reach, however busy the machine is.
correctness:
  - {shape: [1, 2, 64, 64]}
  - {shape: [1, 1, 256, 64], causal: true}
performance:
  - {shape: [1, 2, 128, 64]}
  - {shape: [1, 1, 128, 64], causal: true}
