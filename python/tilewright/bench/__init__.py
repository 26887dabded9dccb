"""What `tilewright bench` runs. docs/bench.md describes its use and its method.

A suite is a module here that defines `SUITE` (see `suite.py`), with its shapes in `workloads/`.
"""

from pathlib import Path

_WORKLOADS = Path(__file__).parent / "workloads"
SUITES = tuple(sorted(path.stem.removesuffix("_cpu") for path in _WORKLOADS.glob("*_cpu.yaml")))
