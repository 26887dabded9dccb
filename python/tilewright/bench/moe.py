"""The expert layer suite, beside the best of transformers' implementations."""

from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

from tilewright.bench.product_common import case_of, check_weights, weight_bytes, with_weights
from tilewright.bench.suite import Call, Case, Contender, Lineup, Shape, Suite
from tilewright.testing import ExpertLayer, Operands, expert_layer
from tilewright.testing.problem import is_fp8

_TOKENS_TO_CHECK = 16

# transformers 5.17 in a CUDA graph: the better of its `grouped_mm` and `batched_mm`.
_TRANSFORMERS_MICROSECONDS = {
    "qwen3-1": 92.1,
    "qwen3-32": 492.9,
    "qwen3-512": 681.2,
    "qwen3-4096": 2040.3,
}


@dataclass(frozen=True, kw_only=True)
class LayerShape(Shape):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    width: int
    dtype: torch.dtype = torch.bfloat16  # Of the weights. Those in fp8 take tokens in bf16.
    weights: str | None = None  # Narrower than `dtype`, which is then the tokens'.

    def __post_init__(self) -> None:
        check_weights(self.weights, self.dtype, self.hidden, self.width)
        if self.top_k > self.experts:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")

    @property
    def token_dtype(self) -> torch.dtype:
        return torch.bfloat16 if is_fp8(self.dtype) else self.dtype

    def matmul_speed(self) -> float:
        return 2 if is_fp8(self.dtype) else 1

    def flops(self) -> float:
        return 6.0 * self.tokens * self.top_k * self.hidden * self.width

    @property
    def chosen_experts(self) -> int:
        """How many get a token: the mean under uniform routing."""
        return round(self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens))

    def traffic(self) -> float:
        return self._bytes(self.chosen_experts)

    def working_set(self) -> float:
        return self.traffic()

    def footprint(self) -> float:
        between_products = self.tokens * self.top_k * 2 * (self.hidden + self.width)
        return self._bytes(self.experts) + between_products * self.token_dtype.itemsize

    def _bytes(self, experts: float) -> float:
        weights = 3 * experts * weight_bytes(self.weights, self.dtype, self.hidden, self.width)
        return weights + 2 * self.tokens * self.hidden * self.token_dtype.itemsize


def _implementations(shape: LayerShape, device: torch.device) -> list[str]:
    """Those that could be the fastest. On a GPU, a graph must be able to capture them."""
    names = ["eager", "grouped_mm"] if device.type == "cpu" else []
    if not names and shape.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] >= 9:
        names = ["grouped_mm"]
    # This one copies an expert's weights for each token that chose it.
    return names + ["batched_mm"] * (shape.tokens * shape.top_k <= 2 * shape.experts)


def _as_transformers_runs(layer: ExpertLayer, shape: LayerShape, implementation: str) -> Call:
    from transformers.models.qwen3_moe import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        num_experts=shape.experts, hidden_size=shape.hidden, moe_intermediate_size=shape.width
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj, experts.down_proj = (
        torch.nn.Parameter(weights, requires_grad=False) for weights in layer.arguments[1:3]
    )
    return partial(experts, layer.x, layer.expert_ids, layer.expert_weights)


def _by_transformers(shape: LayerShape, layers: list[ExpertLayer]) -> list[Contender]:
    try:
        contenders = [
            Contender("transformers", [_as_transformers_runs(one, shape, name) for one in layers])
            for name in _implementations(shape, layers[0].x.device)
        ]
    except ImportError as error:
        return [Contender("transformers", [], refusal=f"needs version 5 or later: {error}")]
    return contenders or [Contender("transformers", [], refusal="it would wait for the device")]


def _expert_ids(shape: LayerShape, seed: int) -> torch.Tensor:
    """Uniform choices, drawn again until they read just the weights that count as traffic."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        ids = torch.rand(shape.tokens, shape.experts, generator=generator).topk(shape.top_k).indices
        if len(ids.unique()) == shape.chosen_experts:
            return ids


def _layer(shape: LayerShape, device: torch.device, seed: int) -> ExpertLayer:
    """With ids and weights of the types that transformers' routers give."""
    operands = Operands(
        dtype=shape.token_dtype,
        b_dtype=shape.dtype,
        device=device,
        scales=(None, "block" if is_fp8(shape.dtype) else None),
        index_dtype=torch.int64,
        seed=seed,
    )
    sizes = (shape.tokens, shape.experts, shape.top_k, shape.hidden, shape.width)
    options = {"weight_only": True} if shape.weights else {}
    layer = expert_layer(*sizes, with_weights(operands, shape.weights), **options)
    layer.expert_ids.copy_(_expert_ids(shape, seed))
    return replace(layer, expert_weights=layer.expert_weights.to(shape.token_dtype))


def _prepare(shape: LayerShape, lineup: Lineup, sets: int) -> Case:
    layers = [_layer(shape, lineup.device, seed) for seed in range(sets)]
    contenders = lineup.ours(layers)
    if lineup.peers and not is_fp8(shape.dtype) and not shape.weights:
        contenders += _by_transformers(shape, layers)
    return case_of(layers[0], contenders, _TOKENS_TO_CHECK)


SUITE = Suite(
    name="moe",
    shape_type=LayerShape,
    prepare=_prepare,
    peers=lambda _: ["transformers"] if find_spec("transformers") else [],
    probes={
        "cpu": LayerShape(name="probe", tokens=1, experts=2, top_k=1, hidden=8, width=8),
        "cuda": LayerShape(name="probe", tokens=4, experts=8, top_k=2, hidden=512, width=256),
    },
    recorded={"transformers": _TRANSFORMERS_MICROSECONDS},
)
