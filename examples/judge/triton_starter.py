"""Flash attention in Triton, written to be read: `tilewright judge triton_starter.py`.

One program takes BM queries of one head, and walks over the keys BN at a time. It never stores the
N x N scores. For each query it keeps the largest score so far, the sum of weights and the weighted
sum of values, and rescales the two sums whenever the largest score grows.

Ways to make it faster: mask only the blocks that need it, tune the tiles, warps and stages, load
through tensor descriptors, and start the longest causal rows first.
"""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(
    q_pointer,
    k_pointer,
    v_pointer,
    out_pointer,
    scale,
    N: tl.constexpr,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    blocks: tl.constexpr = (N + BM - 1) // BM
    head = (tl.program_id(0) // blocks).to(tl.int64) * N * D  # The offset may pass 32 bits.
    first_row = tl.program_id(0) % blocks * BM
    rows = first_row + tl.arange(0, BM)
    features = tl.arange(0, D)
    row_offsets = head + rows[:, None] * D + features[None, :]
    q = tl.load(q_pointer + row_offsets, mask=rows[:, None] < N, other=0.0)

    largest = tl.full([BM], -float("inf"), tl.float32)
    total = tl.zeros([BM], tl.float32)
    out = tl.zeros([BM, D], tl.float32)

    # Under a causal mask, no query of this block sees a key past its last row.
    end = tl.minimum(first_row + BM, N) if CAUSAL else N
    for first_column in range(0, end, BN):
        columns = first_column + tl.arange(0, BN)
        column_offsets = head + columns[:, None] * D + features[None, :]
        k = tl.load(k_pointer + column_offsets, mask=columns[:, None] < N, other=0.0)
        v = tl.load(v_pointer + column_offsets, mask=columns[:, None] < N, other=0.0)

        visible = columns[None, :] < N
        if CAUSAL:
            visible = visible & (columns[None, :] <= rows[:, None])
        scores = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, -float("inf"))

        # With the largest score subtracted, no weight exceeds 1, however large the scores are.
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        shrink = tl.exp2(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None])
        largest = new_largest

    out = out / total[:, None]
    tl.store(out_pointer + row_offsets, out.to(q.dtype), mask=rows[:, None] < N)


def get_tiling(Z, H, N_CTX, HEAD_DIM, causal):
    """Queries and keys in a tile. Wide heads take smaller ones, to fit in shared memory."""
    if not torch.cuda.is_available():  # The interpreter's time goes by the number of tiles.
        rows, columns = 256, 128
    else:
        rows, columns = (128, 64) if HEAD_DIM <= 128 else (64, 32)
    most = max(16, triton.next_power_of_2(N_CTX))
    return min(rows, most), min(columns, most)


def attention(q, k, v, causal, sm_scale, BM, BN):
    """softmax(sm_scale * q k^T) v on contiguous [Z, H, N, D] tensors, with D a power of two."""
    Z, H, N, D = q.shape
    dtype = q.dtype
    if q.is_cpu:  # Triton's interpreter, which stands in for a GPU, cannot multiply bf16.
        q, k, v = q.float(), k.float(), v.float()
    out = torch.empty_like(q)
    scale = sm_scale * math.log2(math.e)  # The hardware's exponential has base 2.
    grid = (Z * H * triton.cdiv(N, BM),)
    attention_kernel[grid](q, k, v, out, scale, N, D, causal, BM, BN, num_warps=4 if D <= 64 else 8)
    return out.to(dtype)
