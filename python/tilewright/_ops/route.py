"""Top-k routing of tokens to experts."""

from torch import Tensor

from tilewright._calls import operation


@operation()
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks each token's best experts, best first. A tie goes to the lower id.

    Args:
        logits: [T, E].
        scoring: "softmax" over all experts, "sigmoid" or "sqrtsoftplus".
        renormalize: Divides the chosen scores by their sum.
        bias: [E]. It is added to the scores for choosing, and never to the weights.
        groups: Experts are in this many equal runs. A run is rated by the sum of its two best
            biased scores, or with no bias by its best score.
        top_groups: How many of the best runs compete.
        scale: Multiplies the weights.

    Returns:
        The int32 ids and the fp32 weights, both [T, top_k], as `moe` takes them.
    """
