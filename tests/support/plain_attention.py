"""One request's attention in fp64, and the inputs that the integration tests share."""

from itertools import accumulate

import torch

HEADS, KV_HEADS, DIM = 4, 2, 64


def exact(q, k, v, *, causal=False, window=(-1, -1), chunk=0, scale=None, **shaping):
    """Takes [S,heads,D], and returns the output [Sq,H,Dv] and the LSE [H,Sq], on the CPU."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[2] ** -0.5)
    position, key = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    if cap := shaping.get("softcap"):
        logits = cap * torch.tanh(logits / cap)
    if (slopes := shaping.get("slopes")) is not None:
        logits -= slopes.cpu()[:, None, None] * (position - key).abs()
    if (bias := shaping.get("qq_bias")) is not None:  # It covers the queries' own keys.
        logits[..., len(k) - len(q) :] += bias.cpu()[: len(q), : len(q)]
    left, right = window[0], 0 if causal else window[1]
    hidden = ((key < position - left) & (left >= 0)) | ((key > position + right) & (right >= 0))
    if chunk:
        hidden |= key // chunk != position // chunk
    logits = logits.masked_fill(hidden, -torch.inf)
    lse = logits.logsumexp(-1)
    if (sinks := shaping.get("sinks")) is not None:
        lse = torch.logaddexp(lse, sinks.cpu().double()[:, None])
    weights = (logits - lse[..., None]).exp().masked_fill(hidden, 0)
    return torch.einsum("hij,jhd->ihd", weights, v), lse


def assert_near(found, wanted):
    """Allows a few roundings of values near 1. A misplaced key is worth far more."""
    tolerance = max(4 * torch.finfo(found.dtype).eps, 2e-5)
    torch.testing.assert_close(found.cpu().double(), wanted, atol=tolerance, rtol=tolerance)


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(device, lengths):
    return indices(device, [0, *accumulate(lengths)])


def pool(device, requests, pages_each, page_size, dtype=torch.float16):
    """K and V caches, and a table of shuffled pages."""
    shape = (2, requests * pages_each, page_size, KV_HEADS, DIM)
    table = torch.randperm(requests * pages_each).view(requests, -1).to(device, torch.int32)
    return *normal(device, *shape, dtype=dtype), table


def rows_of(cache, pages):
    """A request's slots, in order."""
    return cache.float()[pages.long()].flatten(0, 1)
