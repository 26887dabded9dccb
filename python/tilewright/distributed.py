"""Exact attention over keys that are spread across the ranks of a torch.distributed group.

Every rank attends to a part of the keys, and the parts are joined by their LSEs, in fp32. All ranks
of the group must make each call. It begins by comparing their arguments, so that a mistake on one
rank raises on all of them.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

import tilewright as tw
from tilewright._agreement import agree, checksum
from tilewright._parameters import FLOAT8

__all__ = ["merge_across_ranks", "ring_attention", "sharded_kv_attention"]

_Part = tuple[Tensor, Tensor]


def merge_across_ranks(
    out: Tensor, lse: Tensor, *, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Joins every rank's result for the same queries, from any of the three attention calls.

    Returns:
        The output and LSE over all ranks' keys, with the same bits on every rank.
    """

    def describe() -> tuple[dict[str, Any], None]:
        _refuse_derivatives(out, lse)
        part = (out.float() if getattr(out, "dtype", None) in FLOAT8 else out, lse)
        tw.supported_operators(tw.merge_attention, *part, *part)
        shared = {"the device": out.device.type, "the dtype": out.dtype, "out's shape": out.shape}
        return shared, None

    # A capture cannot wait for the other ranks. The warm-up that NCCL needs before it can.
    if not (getattr(out, "is_cuda", False) and torch.cuda.is_current_stream_capturing()):
        agree("merge_across_ranks", describe, out, group)
    merged = _merge_all(_nothing_seen(out.shape, lse.shape, out, sinks=None), (out, lse), group)
    return merged[0].to(out.dtype), merged[1]


def sharded_kv_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """`tilewright.attention` for queries that all ranks hold, and keys that they share out.

    Args:
        q: [B, H, Sq, D], the same on every rank.
        k: [B, Hkv, this rank's keys, D]. Shards follow rank order, and have any lengths.
        v: [B, Hkv, this rank's keys, Dv].

    Returns:
        The whole result, on every rank.
    """
    options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    _, k_starts = _find_shards(q, k, v, sinks, options, group, ring=False)
    rank = dist.get_rank(group)
    lead = k_starts[-1] - q.shape[2] - k_starts[rank]
    part = _attend_to_shard(q, k, v, lead, **options)
    out, lse = _merge_all(_nothing_seen(part[0].shape, part[1].shape, q, sinks), part, group)
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """`tilewright.attention` for a sequence whose queries and keys are both shared out.

    Keys and values go round the ranks, and the next shard travels while this one is in use.

    Args:
        q: [B, H, this rank's queries, D]. Shards follow rank order, and have any lengths.
        k: [B, Hkv, this rank's keys, D].
        v: [B, Hkv, this rank's keys, Dv].

    Returns:
        The result for this rank's queries.
    """
    options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    q_starts, k_starts = _find_shards(q, k, v, sinks, options, group, ring=True)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    first_position = k_starts[-1] - q_starts[-1] + q_starts[rank]
    merged = _nothing_seen((*q.shape[:3], v.shape[3]), q.shape[:3], q, sinks)
    held = [k.contiguous(), v.contiguous()]
    for step in range(ranks):
        owner, next_owner = (rank - step) % ranks, (rank - step - 1) % ranks
        arriving: list[Tensor] = []
        transfers = []
        if step + 1 < ranks:
            length = k_starts[next_owner + 1] - k_starts[next_owner]
            arriving = [x.new_empty((*x.shape[:2], length, x.shape[3])) for x in held]
            transfers = _pass_on(held, arriving, group)
        lead = first_position - k_starts[owner]
        merged = _merge(merged, _attend_to_shard(q, held[0], held[1], lead, **options))
        for transfer in transfers:
            transfer.wait()
        held = arriving
    out = merged[0].to(q.dtype)
    return (out, merged[1]) if return_lse else out


def _merge_all(merged: _Part, own: _Part, group: dist.ProcessGroup | None) -> _Part:
    """Adds every rank's part, in rank order."""
    for part in zip(_gather(own[0], group), _gather(own[1], group), strict=True):
        merged = _merge(merged, part)
    return merged


def _gather(tensor: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    """This rank's entry is `tensor` itself, so that a backward pass meets the merge, and raises."""
    parts = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.detach().contiguous(), group=group)
    parts[dist.get_rank(group)] = tensor
    return parts


def _find_shards(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    options: dict[str, Any],
    group: dist.ProcessGroup | None,
    *,
    ring: bool,
) -> tuple[list[int], list[int]]:
    """Where each rank's queries and keys start, then their ends."""

    def describe() -> tuple[dict[str, Any], tuple[int, int]]:
        _refuse_derivatives(q, k, v, sinks)
        tw.supported_operators(tw.attention, q, k, v, sinks=sinks, **options)
        device, scale, softcap = q.device.type, options["scale"], options["softcap"]
        shared = {
            "the device": device,
            "the dtype of q, k and v": [x.dtype for x in (q, k, v)],
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            "[B,H,Hkv,D,Dv]": [*q.shape[:2], k.shape[1], q.shape[3], v.shape[3]],
            "causal": bool(options["causal"]),
            "scale": float(q.shape[3] ** -0.5 if scale is None else scale),
            "window": [int(side) for side in options["window"] or (-1, -1)],
            "softcap": None if softcap is None else float(softcap),
            "the checksum of sinks": None if sinks is None else checksum(sinks.float()),
        }
        if not ring:
            shared |= {"Sq": q.shape[2], "the checksum of q": checksum(q)}
        return shared, (q.shape[2], k.shape[2])

    shards = agree("ring_attention" if ring else "sharded_kv_attention", describe, q, group)
    q_starts, k_starts = ([0, *accumulate(shard[side] for shard in shards)] for side in (0, 1))
    return q_starts, k_starts


def _refuse_derivatives(*arguments: Any) -> None:
    """The kernels refuse these too, but by then the other ranks would be waiting for data."""
    if torch._C._are_functorch_transforms_active() or any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise RuntimeError(
            "tilewright.distributed is forward only, and takes no dual tensors and no transform "
            "of torch.func"
        )


def _pass_on(
    leaving: list[Tensor], arriving: list[Tensor], group: dist.ProcessGroup | None
) -> list[dist.Work]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    transfers = [
        dist.P2POp(operation, tensor.detach(), group=group, tag=tag, group_peer=peer % ranks)
        for operation, tensors, peer in (
            (dist.isend, leaving, rank + 1),
            (dist.irecv, arriving, rank - 1),
        )
        for tag, tensor in enumerate(tensors)
        if tensor.numel()
    ]
    return dist.batch_isend_irecv(transfers) if transfers else []


def _attend_to_shard(
    q: Tensor, k: Tensor, v: Tensor, lead: int, *, causal: Any, window: Any, **options: Any
) -> _Part:
    """Attention where the first query is `lead` positions after the shard's first key.

    The kernels line up the last query with the last key, so the window moves by the difference.
    Dropping the last queries that see nothing, and the last keys that nothing sees, keeps both of
    its sides from going negative.
    """
    left, right = window or (-1, -1)
    right = 0 if causal else right
    queries, keys = q.shape[2], k.shape[2]
    if left >= 0:
        queries = min(queries, max(keys + left - lead, 0))
    if right >= 0:
        keys = min(keys, max(lead + queries + right, 0))
    shift = lead + queries - keys
    window = (
        max(left - shift, 0) if left >= 0 else -1,
        max(right + shift, 0) if right >= 0 else -1,
    )
    seen = (q[:, :, :queries], k[:, :, :keys], v[:, :, :keys])
    out, lse = tw.attention(*seen, window=window, return_lse=True, **options)
    if dropped := q.shape[2] - queries:
        out = torch.nn.functional.pad(out, (0, 0, 0, dropped))
        lse = torch.nn.functional.pad(lse, (0, dropped), value=-torch.inf)
    return out, lse


def _nothing_seen(
    out_shape: tuple[int, ...], lse_shape: tuple[int, ...], like: Tensor, sinks: Tensor | None
) -> _Part:
    """The result over no keys. Sinks enter here, so that they count once."""
    out = like.new_zeros(out_shape, dtype=torch.float32)
    if sinks is None:
        return out, out.new_full(lse_shape, -torch.inf)
    return out, sinks.float()[:, None].expand(lse_shape).contiguous()


def _merge(merged: _Part, part: _Part) -> _Part:
    return tw.merge_attention(*merged, part[0].float(), part[1])
