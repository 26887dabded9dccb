"""The expert layer."""

from torch import Tensor

from tilewright._autocast import lower
from tilewright._calls import operation


@operation(lower("x", "w_gate_up", "w_down"))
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
        backend: Restricts the choice of kernel for the two GEMMs.

    Returns:
        The output [T, H].
    """
