"""What the tests of `tilewright tune` share."""

import sys

from tilewright._tuning.entries import Remarks, TypeFlags, read_entries

COMMAND = [sys.executable, "-m", "tilewright", "tune"]
QUICK = ["--iters", "4", "--final_ms", "1", "--no_warmup"]


def size_line(m, n=40, k=72, **more):
    extras = "".join(f", {key}: {value}" for key, value in more.items())
    return f"- {{M: {m}, N: {n}, K: {k}, rowMajorA: T, rowMajorB: N{extras}}}\n"


def entries_in(path):
    return read_entries(path, TypeFlags(), Remarks())
