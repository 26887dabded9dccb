"""RMS normalisation."""

from torch import Tensor

from tilewright._calls import operation


@operation()
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """x * rsqrt(mean(x^2) + eps) * (weight + weight_offset), over the last dimension, in fp32.

    Args:
        x: [T, H] or [T, heads, D].
        weight: [H] or [D]. With None, rows are only normalised.
        residual: Has x's shape. x is added to it in place, and that sum is what is normalised.
        weight_offset: 1 in Gemma.
        out: Receives the output, in place of a new tensor of x's type.
    """
