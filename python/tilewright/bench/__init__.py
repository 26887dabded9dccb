"""What `tilewright bench` runs. docs/bench.md describes its use and its method.

A suite is a module here that defines `SUITE` (see `suite.py`), with its shapes in `workloads/`.
"""

SUITES = ("attention", "paged", "gemm", "grouped", "moe")
