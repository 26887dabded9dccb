"""The public matrix products. docs/api.md states the rules that they share."""

import torch
from torch import Tensor

from tilewright._calls import GEMM, GROUPED_GEMM, MOE, QUANTIZE
from tilewright._dispatch import make_pair, multiply

Scale = float | Tensor


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    activation: str | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """activation(alpha * a @ b + bias + beta * c), summed in fp32, or in int32 for int8.

    Args:
        a: [M, K] or [L, M, K].
        b: [K, N] or [L, K, N]. For a linear layer, pass `weight.T`: nothing is copied.
        bias: [N] or [M, 1].
        c: Broadcasts to the output, and may be `out`.
        beta: By default 1, if `c` is given. With 0, `c` is not read.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        a_scale: Stored value x scale = true value. One value, [M, 1] or [M, ceil(K / 128)].
        b_scale: One value, [1, N] or [ceil(K / 128), ceil(N / 128)].
            Scales by block may be fp32, bf16 or e8m0, and the others are fp32.
        out_dtype: By default a's type, but bfloat16 for fp8 and int32 for int8.
        out: Receives the output, in place of a new tensor.
        backend: Restricts the choice of kernel to one back end or one operator, by name.

    Returns:
        The output, [M, N] or [L, M, N].
    """
    if beta is None:
        beta = 0.0 if c is None else 1.0
    inputs = (a, b, bias, c, alpha, beta, activation, a_scale, b_scale, out_dtype)
    return multiply(GEMM, inputs, out, backend)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Multiplies each run of a's rows by its own matrix, with the options of `gemm`.

    Args:
        a: [T, K].
        b: [G, K, N].
        offsets: [G], int32 or int64. Where each group's rows end. Later rows give zeros.
        bias: [G, N].
        b_scale: One value, [G], [G, 1, N] or [G, ceil(K / 128), ceil(N / 128)].

    Returns:
        The output [T, N].
    """
    return multiply(GROUPED_GEMM, (a, b, offsets, bias, a_scale, b_scale, out_dtype), out, backend)


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | None = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    silu_alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums their results by weight.

    An expert's hidden value is activation(min(gate, limit)) * (clamp(up, +-limit) + up_offset).

    Args:
        x: [T, H].
        w_gate_up: [E, 2I, H], gate rows first. It has x's type, or is fp8.
        w_down: [E, H, I].
        expert_ids: [T, top_k], int32 or int64. An id outside [0, E) adds nothing.
        expert_weights: [T, top_k], of any float type.
        gate_up_bias, down_bias: [E, 2I] and [E, H].
        gate_up_scale, down_scale: For fp8 weights, an fp32, bf16 or e8m0 value for each
            128 x 128 block.
        interleaved: The rows of `w_gate_up` go gate, up, gate, up.
        silu_alpha: SiLU becomes x * sigmoid(silu_alpha * x).
        backend: Restricts the choice of kernel for the two products.

    Returns:
        The output [T, H].
    """
    data = (x, w_gate_up, w_down, expert_ids, expert_weights)
    extras = (gate_up_bias, down_bias, gate_up_scale, down_scale)
    options = (activation, interleaved, limit, silu_alpha, up_offset, None)
    return multiply(MOE, data + extras + options, out, backend)


def quantize(
    x: Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rounds to fp8, with the scale for each block that takes its largest value to the type's.

    Args:
        x: [R, C] or [L, R, C].
        block: Its rows and columns. Each is 1, 128, or -1 for all.

    Returns:
        The values, and their fp32 scales: x is about values * scale.
    """
    return make_pair(QUANTIZE, (x, block, dtype), backend)
