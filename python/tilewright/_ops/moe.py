"""The expert layer."""

from torch import Tensor

from tilewright._autocast import lower
from tilewright._calls import operation
from tilewright._parameters import Weights

_ADDED = ("weight_only", "w_gate_up_packed", "w_down_packed")


@operation(lower("x", "w_gate_up", "w_down"), added=_ADDED)
def moe(
    x: Tensor,
    w_gate_up: Weights,
    w_down: Weights,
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
    weight_only: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Sends each token through its experts, and sums their results by weight.

    An expert's hidden value is activation(min(gate, limit)) * (clamp(up, +-limit) + up_offset).

    Args:
        x: [T, H].
        w_gate_up: [E, 2I, H], gate rows first. It has x's type, or is fp8, int8 or packed.
        w_down: [E, H, I].
        expert_ids: [T, top_k], int32 or int64. An id outside [0, E) adds nothing.
        expert_weights: [T, top_k], of any float type.
        gate_up_bias, down_bias: [E, 2I] and [E, H].
        gate_up_scale, down_scale: For fp8 and int8 weights, an fp32, bf16 or e8m0 value for each
            block of 128 x 128, or of 32 x 32. Under fp8 weights, each product's input is rounded to
            e4m3 in blocks as wide.
        weight_only: Leaves out that rounding. With it, or with int8 weights, x has 16 bits, and a
            scale may also be [E, 1, 1] or have a value for each row: [E, 2I, 1] and [E, H, 1].
        interleaved: The rows of `w_gate_up` go gate, up, gate, up.
        silu_alpha: SiLU becomes x * sigmoid(silu_alpha * x).
        backend: Restricts the choice of kernel for the two GEMMs.

    Returns:
        The output [T, H].
    """


@operation(lower("x", "w_gate_up", "w_down"), added=_ADDED)
def routed_moe(
    x: Tensor,
    logits: Tensor,
    w_gate_up: Weights,
    w_down: Weights,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    routing_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    routing_scale: float = 1.0,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    residual: Tensor | None = None,
    activation: str | None = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    silu_alpha: float = 1.0,
    up_offset: float = 0.0,
    weight_only: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """residual + moe(rms_norm(x), route(logits)), in one call. It takes the options of all three.

    Args:
        x: [T, H].
        logits: [T, E].
        routing_bias, routing_scale: The `bias` and `scale` of `route`.
        norm_weight: [H]. Without it there is no norm.
        norm_eps, norm_offset: The `eps` and `weight_offset` of `rms_norm`.
        residual: [T, H], added in fp32 before the output is rounded. It is only read, and may be
            `x` or `out`.
        backend: Restricts the choice of kernel to one back end or one operator, by name.

    Returns:
        The output [T, H].
    """
