"""Starts a process that sleeps, logs its number, and never returns."""

import subprocess
import time

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    print("sleeper", subprocess.Popen(["sleep", "600"]).pid)
    while True:
        time.sleep(1)
