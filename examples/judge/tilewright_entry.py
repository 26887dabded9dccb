"""Our own entry: `tilewright judge examples/judge/tilewright_entry.py --allow tilewright`.

The library lists the kernels that can run a problem, fastest first, each with its tile. So
`get_tiling` reports the first one's tile, and `attention` runs the fastest with a given tile.
"""

import torch

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kernels(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, sm_scale: float | None = None
) -> dict[tuple[int, int], str]:
    """For each tile, the fastest kernel that has it, in order of speed."""
    fastest: dict[tuple[int, int], str] = {}
    for choice in tw.supported_operators(tw.attention, q, k, v, causal=causal, scale=sm_scale):
        if choice.backend != "reference":
            fastest.setdefault((choice.tile_rows, choice.tile_columns), choice.name)
    return fastest


def get_tiling(Z: int, H: int, N_CTX: int, HEAD_DIM: int, causal: bool) -> tuple[int, int]:
    """The query rows and key columns in a tile of the fastest kernel."""
    like = torch.empty(Z, H, N_CTX, HEAD_DIM, dtype=torch.float16, device=DEVICE)  # Never read.
    return next(iter(kernels(like, like, like, causal)))


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    sm_scale: float,
    BM: int,
    BN: int,
) -> torch.Tensor:
    """Attention by the kernel whose tile is BM x BN."""
    by_tile = kernels(q, k, v, causal, sm_scale)
    if (BM, BN) not in by_tile:
        raise ValueError(f"no kernel has the tile BM={BM}, BN={BN}; the tiles are {list(by_tile)}")
    return tw.attention(q, k, v, causal=causal, scale=sm_scale, backend=by_tile[BM, BN])
