"""Seeded mixtures of shapes, layouts, types and options, as `tilewright stress` draws them."""

import torch
from harness import verify_trial

from tilewright.stress.dice import Dice


def verify_random_case(draw, seed, device):
    """The CPU's kernels get one, two or three threads, whatever the rest of the run has."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + seed % 3)
    try:
        verify_trial(draw(Dice(f"{draw.__name__} {seed}", device)))
    finally:
        torch.set_num_threads(threads)
