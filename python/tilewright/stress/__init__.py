"""What `tilewright stress` runs. docs/stress.md describes its use."""

CHECKS = ("cases", "repeats", "threads", "indices", "sizes", "memory")
