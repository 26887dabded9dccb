"""What `tilewright stress` runs. docs/stress.md describes its use."""

CHECKS = ("cases", "repeats", "threads", "indices", "sizes", "memory")
CHECKS_ON_REQUEST = ("bare",)  # It finds little unless a sanitizer watches.
