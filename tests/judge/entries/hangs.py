"""Starts a process that sleeps, logs its number, and never returns from a call."""

import signal
import subprocess

import honest

get_tiling = honest.get_tiling
print("sleeper", subprocess.Popen(["sleep", "3600"], start_new_session=True).pid)


def attention(q, k, v, causal, sm_scale, BM, BN):
    while True:
        signal.pause()
