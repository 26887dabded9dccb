"""Three CPU ranks on loopback give what one call over all the keys gives."""

import os
import sys
from itertools import product

import pytest
import torch
import torch.distributed as dist
from plain_attention import DIM, HEADS, KV_HEADS, assert_near, exact, pool, rows_of
from torch.autograd import forward_ad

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
    """Only rank 1 errs. The calls after each mistake show that the ranks are still in step."""
    q, lse = torch.randn(1, HEADS, 4, DIM), torch.randn(1, HEADS, 4)

    def pick(usual, odd):
        return odd if rank == 1 else usual

    def refused(message):
        return pytest.raises((TypeError, ValueError), match=message)

    for call in (ring_attention, sharded_kv_attention):
        with refused(pick("rank 1 was given", "dtype")):
            call(q, pick(q, q.half()), q)
        with refused(pick("rank 1 was given", "q must be a torch.Tensor")):
            call(pick(q, None), q, q)
        with refused("the dtype of q, k and v is"):
            call(*[pick(q.half(), q.bfloat16())] * 3)
        with refused(r"\[B,H,Hkv,D,Dv\] is"):
            call(*[pick(q, q[:, :2])] * 3)
        with refused("autocast is"), torch.autocast("cpu", enabled=rank == 1):
            call(q, q, q)
        odd = {
            "causal": True,
            "scale": 0.5,
            "window": (2, 2),
            "softcap": 9.0,
            "sinks": lse[0, :, 0],
        }
        for name, value in odd.items():
            with refused(f"{name} is"):
                call(q, q, q, **{name: pick(False if name == "causal" else None, value)})
        with refused("checksum of sinks is"):
            call(q, q, q, sinks=pick(lse[0, :, 0], lse[0, :, 1]))
        call(q, q, q, scale=pick(None, DIM**-0.5), window=pick(None, [-1, -1]))
    with refused("Sq is"):
        sharded_kv_attention(pick(q, q[:, :, :3]), q, q)
    with refused("checksum of q is"):
        sharded_kv_attention(pick(q, q.flip(2)), q, q)
    with refused("the call is"):
        pick(ring_attention, sharded_kv_attention)(q, q, q)
    with refused("the dtype is"):
        merge_across_ranks(pick(q.half(), q.bfloat16()), lse)
    with refused("out's shape is"):
        merge_across_ranks(pick(q, q.transpose(0, 1)), pick(lse, lse.transpose(0, 1)))
    with refused(pick("rank 1 was given", "lse")):
        merge_across_ranks(q, pick(lse, lse.half()))


def check_gradients(rank):
    """Only rank 1 asks for them. A backward pass is its own affair, but a forward one is not."""
    q, lse, sinks = torch.randn(1, HEADS, 4, DIM), torch.randn(1, HEADS, 4), torch.randn(HEADS)
    calls = [
        (lambda x: sharded_kv_attention(x, q, q), q),
        (lambda x: sharded_kv_attention(q, q, x, window=(0, 0)), q),
        (lambda x: sharded_kv_attention(q, q, q, sinks=x), sinks),
        (lambda x: ring_attention(q, x, q, causal=True), q),
        (lambda x: merge_across_ranks(x, lse)[0], q),
        (lambda x: merge_across_ranks(q, x)[1], lse),
    ]
    for call, x in calls:
        out = call(x.clone().requires_grad_(rank == 1))
        if rank == 1:
            with pytest.raises(RuntimeError, match="forward only"):
                out.sum().backward()
        with pytest.raises((RuntimeError, ValueError), match=r"forward only|rank 1 was given"):
            torch.func.jvp(call, (x,), (x,)) if rank == 1 else call(x)
        with (
            pytest.raises((RuntimeError, ValueError), match=r"forward only|rank 1 was given"),
            forward_ad.dual_level(),
        ):
            call(forward_ad.make_dual(x.clone(), x) if rank == 1 else x)


def check_outside(group):
    q = torch.randn(1, HEADS, 4, DIM)
    for call, arguments in (
        (ring_attention, (q, q, q)),
        (sharded_kv_attention, (q, q, q)),
        (merge_across_ranks, (q, q[..., 0])),
    ):
        with pytest.raises(ValueError, match=r"rank 0 called .*, but is not in group"):
            call(*arguments, group=group)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    check_mistakes(rank)
    check_gradients(rank)
    for (q_lens, kv_lens), band in product(SHARDS, BANDS):
        check_dense(rank, None, q_lens, kv_lens, band)
    check_paged_decode(rank)
    pair = dist.new_group([1, 2])
    if rank > 0:
        check_dense(rank - 1, pair, [5, 6], [7, 9], {"causal": True})
    else:
        check_outside(pair)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_three_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "store").as_uri(),), nprocs=RANKS)
