"""Three CPU ranks on loopback give what one call over all the keys gives."""

import os
import sys
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from plain_attention import DIM, HEADS, KV_HEADS, assert_near, exact, pool, rows_of

import tilewright as tw
from tilewright.distributed import merge_across_ranks, ring_attention, sharded_kv_attention

RANKS = 3
BANDS = [{}, {"causal": True}, {"causal": True, "window": (3, -1)}, {"window": (9, 2)}]
# Each rank's queries, and each rank's keys.
SHARDS = [([8, 8, 8], [8, 8, 8]), ([1, 0, 12], [17, 6, 0]), ([9, 11, 2], [0, 4, 5])]


def check_dense(rank, group, q_lens, kv_lens, band):
    q, sinks = torch.randn(1, HEADS, sum(q_lens), DIM), torch.randn(HEADS)
    k, v = torch.randn(2, 1, KV_HEADS, sum(kv_lens), DIM)
    shard = [x.split(kv_lens, dim=2)[rank] for x in (k, v)]
    for options in (band, {**band, "sinks": sinks, "softcap": 2.0, "scale": 0.3}):
        wanted, wanted_lse = exact(*(x[0].transpose(0, 1) for x in (q, k, v)), **options)
        out, lse = sharded_kv_attention(q, *shard, **options, return_lse=True, group=group)
        assert_near(out[0].transpose(0, 1), wanted)
        assert_near(lse[0], wanted_lse)
        own = q.split(q_lens, dim=2)[rank]
        out, lse = ring_attention(own, *shard, **options, return_lse=True, group=group)
        assert_near(out[0].transpose(0, 1), wanted.split(q_lens)[rank])
        assert_near(lse[0], wanted_lse.split(q_lens, dim=1)[rank])


def check_paged_decode(rank):
    """Pages are dealt out in turn, so the second request has none on the last rank."""
    q, (k, v, table) = torch.randn(2, HEADS, DIM).half(), pool("cpu", 2, 6, 4)
    lengths = torch.tensor([22, 5])
    own = (lengths[:, None] - 4 * torch.arange(rank, 6, RANKS)).clamp(0, 4).sum(1)
    part = tw.paged_attention(q, k, v, torch.arange(3), own, table[:, rank::RANKS], return_lse=True)
    out, _ = merge_across_ranks(*part)
    for b, n in enumerate(lengths):
        wanted, _ = exact(q[b, None], rows_of(k, table[b])[:n], rows_of(v, table[b])[:n])
        assert_near(out[b, None], wanted)


def check_mistakes(rank):
    q = torch.randn(1, HEADS, 4, DIM)
    with pytest.raises(ValueError, match="dtype" if rank == 1 else "rank 1 was given"):
        ring_attention(q, q.half() if rank == 1 else q, q)
    with pytest.raises(ValueError, match="must be this rank's"):
        ring_attention(*[q[:, : 2 + rank]] * 3)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    torch.manual_seed(0)
    check_mistakes(rank)
    for (q_lens, kv_lens), band in product(SHARDS, BANDS):
        check_dense(rank, None, q_lens, kv_lens, band)
    check_paged_decode(rank)
    pair = dist.new_group([1, 2])
    if rank > 0:
        check_dense(rank - 1, pair, [5, 6], [7, 9], {"causal": True})
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_three_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "store").as_uri(),), nprocs=RANKS)
