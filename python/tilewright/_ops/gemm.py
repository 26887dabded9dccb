"""Dense, batched and grouped GEMM."""

import torch
from torch import Tensor

from tilewright._autocast import lower
from tilewright._calls import operation
from tilewright._parameters import Scale, Weights


@operation(
    lower("a", "b"),
    defaults={"beta": lambda given: 0.0 if given["c"] is None else 1.0},
    added=("gated", "norm_weight", "norm_eps", "norm_offset", "b_packed"),
)
def gemm(
    a: Tensor,
    b: Weights,
    *,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    activation: str | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    gated: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """activation(alpha * a @ b + bias + beta * c), summed in fp32, or in int32 for int8.

    Args:
        a: [M, K] or [L, M, K].
        b: [K, N] or [L, K, N]. For a linear layer, pass `weight.T`: nothing is copied.
            Under a 16-bit a it may be fp8 or int8. PackedWeights W, [N, K], stand for W.T.
        bias: [N] or [M, 1].
        c: Broadcasts to the output, and may be `out`.
        beta: By default 1, if `c` is given. With 0, `c` is not read.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        a_scale: Stored value x scale = true value. One value, [M, 1] or [M, ceil(K / 128)].
        b_scale: One value, [1, N] or [ceil(K / 128), ceil(N / 128)].
            Scales by block may be fp32, bf16 or e8m0, and the others are fp32.
            Blocks may be 32 wide in place of 128, as their shape tells.
        gated: b has N = 2I columns, gates first, and the output has I: activation(gate) * up.
            `alpha`, the scales and `bias` apply before that. There is no `c`.
        norm_weight: [K]. a's rows first go through `rms_norm`, with `norm_eps` as its `eps` and
            `norm_offset` as its `weight_offset`. a is then fp16, bf16 or fp32, and has no scale.
        out_dtype: By default a's type, but bfloat16 for fp8 and int32 for int8.
        out: Receives the output, in place of a new tensor.
        backend: Restricts the choice of kernel to one back end or one operator, by name.

    Returns:
        The output, [M, N] or [L, M, N].
    """


@operation(lower("a", "b"))
def gemm_quantize(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    gated: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """quantize(gemm(a, b)), to e4m3 in blocks of 1 x 128, with the options of `gemm`.

    Args:
        a: [M, K]. Before their rounding, values have its type, or bfloat16 if it has 8 bits.
        b: [K, N].

    Returns:
        The values and their fp32 scales, which the next product takes as `a` and `a_scale`.
    """


@operation(lower("a", "b"), batch_of_one=True, added=("b_packed",))
def grouped_gemm(
    a: Tensor,
    b: Weights,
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
        b: [G, K, N], or PackedWeights [G, N, K].
        offsets: [G], int32 or int64. Where each group's rows end. Later rows give zeros.
        bias: [G, N].
        b_scale: One value, [G], [G, 1, N] or [G, ceil(K / 128), ceil(N / 128)].

    Returns:
        The output [T, N].
    """
