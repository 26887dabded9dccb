"""The accuracy rule on the Q, K and V of a real model."""

import os

import pytest
import torch
from cases import BF16, FP16, label
from gpt2_capture import LAYERS, MODEL, capture
from harness import verify

from tilewright.testing import Problem

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def layers():
    if path := os.environ.get("TILEWRIGHT_GPT2_CAPTURE"):
        return torch.load(path)
    pytest.importorskip("transformers")
    try:
        return capture()
    except OSError:
        pytest.skip(f"cannot download {MODEL}; TILEWRIGHT_GPT2_CAPTURE can name a saved capture")


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
@pytest.mark.parametrize("layer", range(LAYERS))
def test_prefill(device, layers, layer, dtype):
    verify(Problem(*layers[layer].to(device, dtype)[:, None], (), {"causal": True}))


@pytest.mark.paged
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
@pytest.mark.parametrize("layer", range(LAYERS))
def test_a_step_over_a_paged_cache(device, layers, layer, dtype):
    q, k, v = layers[layer].to(device, dtype).transpose(1, 2)
    rows = [range(1023, 1024), range(500, 501), range(773, 777), range(860, 1000)]
    starts = torch.tensor([0, *map(len, rows)], device=device).cumsum(0)
    kv_lens = torch.tensor([own.stop for own in rows], device=device)
    table = torch.arange(64, device=device).expand(len(rows), -1)
    queries = q[[row for own in rows for row in own]]
    verify(
        Problem(
            queries, k.unflatten(0, (64, 16)), v.unflatten(0, (64, 16)), (starts, kv_lens, table)
        )
    )
