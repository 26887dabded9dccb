"""A decoder layer as five calls: reads its weights and settings from the module, and runs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

import tilewright as tw
from tilewright._parameters import Weights
from tilewright.integrations.transformers._accelerate._families import Family
from tilewright.integrations.transformers._accelerate._stacking import stacked
from tilewright.integrations.transformers._accelerate._stock import (
    FLOATS,
    is_stock_code,
    stock_name,
)
from tilewright.integrations.transformers._mxfp4 import Mxfp4Experts

_ACTIVATIONS = {
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
}


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return tw.rms_norm(x, self.weight, eps=self.eps, weight_offset=self.offset, **options)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, norm: Norm | None = None, **options: Any) -> Tensor:
        if norm is not None:
            options.update(norm_weight=norm.weight, norm_eps=norm.eps, norm_offset=norm.offset)
        return tw.gemm(x, self.weight.T, bias=self.bias, **options)


class Heads(NamedTuple):
    """What attention needs of a layer."""

    queries: int
    keys: int
    dim: int
    scale: float
    softcap: float | None
    sinks: Tensor | None
    q_norm: Norm | None
    k_norm: Norm | None


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear
    activation: str

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        return self.down(self.gate_up(x, norm, gated=True, activation=self.activation), c=residual)


class Experts(NamedTuple):
    router: Linear
    gate_up: Weights
    down: Weights
    top_k: int
    options: dict[str, Any]

    def __call__(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        return tw.routed_moe(
            x,
            self.router(x, norm),
            self.gate_up,
            self.down,
            self.top_k,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            norm_offset=norm.offset,
            residual=residual,
            **self.options,
        )


# Takes the layer's heads and q, k and v, each [T,heads,D], and gives [T,H,D].
Attend = Callable[[Heads, Tensor, Tensor, Tensor], Tensor]


class Layer(NamedTuple):
    slot: int  # In the cache.
    before_attention: Norm
    qkv: Linear
    heads: Heads
    o: Linear
    before_mlp: Norm
    mlp: Mlp | Experts
    after: tuple[Norm, Norm] | None  # Attention and the MLP, in Gemma.

    def takes(self, hidden: Tensor) -> bool:
        weight = self.qkv.weight
        return hidden.dtype == weight.dtype and hidden.device == weight.device

    def run(self, h: Tensor, attend: Attend) -> Tensor:
        """Takes and gives [T,hidden]. `h` is only read, as a hook may have kept it."""
        heads, mlp = self.heads, self.mlp
        qkv = self.qkv(h, self.before_attention).view(h.shape[0], -1, heads.dim)
        q, k, v = qkv.split_with_sizes((heads.queries, heads.keys, heads.keys), 1)
        attended = attend(heads, q, k, v).flatten(1)
        if self.after is None:
            h = self.o(attended, c=h)
            return mlp(h, self.before_mlp, h)
        assert isinstance(mlp, Mlp)
        total = self.after[0](self.o(attended))
        normed = self.before_mlp(h, residual=total)
        return self.after[1](mlp(normed, None, None)).add_(total)


class _UnknownError(Exception):
    """A part of the layer is not what its family has there."""


def read_layer(layer: Any, family: Family) -> Layer | None:
    """None if the layer must run its own code. Hooks on the layer itself are left to the caller."""
    try:
        return _read_layer(layer._modules, family)
    except _UnknownError:
        return None


def read_norm(norm: Any, family: Family) -> Norm | None:
    try:
        return _norm(norm, family)
    except _UnknownError:
        return None


def _require(condition: Any) -> None:
    if not condition:
        raise _UnknownError


def _read_layer(parts: dict[str, Any], family: Family) -> Layer:
    attention = parts.get("self_attn")
    _require(stock_name(attention) == family.stem + "Attention")
    assert attention is not None
    _require(attention.is_causal and not (attention.training and attention.attention_dropout))
    inner = attention._modules
    q, k, v, o = [_linear(inner.get(name)) for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    _require(k.weight.shape == v.weight.shape and _alike(q.weight, o.weight))

    q_norm = k_norm = after = None
    if family.head_norms:
        q_norm, k_norm = _norm(inner.get("q_norm"), family), _norm(inner.get("k_norm"), family)
        _require(q_norm.eps == k_norm.eps)
    dim = attention.head_dim
    _require(dim <= 512)
    heads = Heads(
        q.weight.shape[0] // dim,
        k.weight.shape[0] // dim,
        dim,
        attention.scaling,
        attention.attn_logit_softcapping if family.softcap else None,
        _parameter(attention, "sinks") if family.sinks else None,
        q_norm,
        k_norm,
    )

    first = _norm(parts.get("input_layernorm"), family)
    second = _norm(parts.get("post_attention_layernorm"), family)
    if family.gemma_norms:
        after = second, _norm(parts.get("post_feedforward_layernorm"), family)
        second = _norm(parts.get("pre_feedforward_layernorm"), family)
    mlp = _feed_forward(parts.get("mlp"), family, q.weight)
    return Layer(attention.layer_idx, first, _stack(q, k, v), heads, o, second, mlp, after)


def _feed_forward(mlp: Any, family: Family, like: Tensor) -> Mlp | Experts:
    name = stock_name(mlp)
    if name == family.stem + "SparseMoeBlock":
        router, experts = _router_and_experts(mlp, "gate", family, like)
        options = {"renormalize": bool(router.norm_topk_prob), "activation": _activation(experts)}
        weights = experts.gate_up_proj, experts.down_proj
        return Experts(Linear(router.weight, None), *weights, router.top_k, options)

    _require(name == family.stem + "MLP")
    if type(mlp._modules.get("experts")) is Mxfp4Experts:
        return _packed_experts(mlp, family, like)
    if family.prefix == "GptOss":
        router, experts = _router_and_experts(mlp, "router", family, like)
        _require("_apply_gate" not in vars(experts) and is_stock_code(type(experts)._apply_gate))
        options = {
            "gate_up_bias": _parameter(experts, "gate_up_proj_bias"),
            "down_bias": _parameter(experts, "down_proj_bias"),
            "interleaved": True,
            "limit": experts.limit,
            "silu_alpha": experts.alpha,
            "up_offset": 1.0,
        }
        logits = Linear(router.weight, _parameter(router, "bias"))
        return Experts(logits, experts.gate_up_proj.mT, experts.down_proj.mT, router.top_k, options)

    gate, up, down = [_linear(mlp._modules.get(x)) for x in ("gate_proj", "up_proj", "down_proj")]
    _require(gate.weight.shape == up.weight.shape)
    _require(_alike(gate.weight, like) and _alike(down.weight, like))
    activation = _activation(mlp)
    return Mlp(_stack(gate, up), down, activation)


def _packed_experts(mlp: Any, family: Family, like: Tensor) -> Experts:
    router, experts = mlp._modules.get("router"), mlp._modules["experts"]
    _require(stock_name(router) == family.stem + "TopKRouter" and stock_name(experts))
    logits = Linear(_parameter(router, "weight"), _parameter(router, "bias"))
    gate_up, down = experts.weights()
    _require(_alike(logits.weight, like) and gate_up.device == like.device)
    return Experts(logits, gate_up, down, router.top_k, experts.options())


def _router_and_experts(mlp: Any, name: str, family: Family, like: Tensor) -> tuple[Any, Any]:
    router, experts = mlp._modules.get(name), mlp._modules.get("experts")
    _require(stock_name(router) == family.stem + "TopKRouter")
    _require(stock_name(experts) == family.stem + "Experts")
    weights = [_parameter(experts, "gate_up_proj"), _parameter(experts, "down_proj")]
    weights.append(_parameter(router, "weight"))
    # Under expert parallelism, the router knows more experts than are here.
    _require(all(_alike(each, like) and each.shape[0] == weights[0].shape[0] for each in weights))
    return router, experts


def _activation(owner: Any) -> str:
    name = stock_name(owner._modules.get("act_fn"))
    if name not in _ACTIVATIONS:
        raise _UnknownError
    return _ACTIVATIONS[name]


def _parameter(module: Any, name: str) -> Tensor:
    """Quantised and sharded weights are of other classes or types, and offloaded ones are meta."""
    x = module._parameters.get(name)
    if type(x) is not nn.Parameter or x.dtype not in FLOATS or not (x.is_cuda or x.is_cpu):
        raise _UnknownError
    return x


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.get_device() == second.get_device()


def _norm(norm: Any, family: Family) -> Norm:
    _require(stock_name(norm) == family.stem + "RMSNorm")
    if family.gemma_norms:
        return Norm(_parameter(norm, "weight"), norm.eps, 1.0)
    return Norm(_parameter(norm, "weight"), norm.variance_epsilon, 0.0)


def _linear(linear: Any) -> Linear:
    _require(stock_name(linear) == "torch.nn.modules.linear.Linear")
    unbiased = linear._parameters.get("bias", False) is None
    return Linear(_parameter(linear, "weight"), None if unbiased else _parameter(linear, "bias"))


def _stack(*parts: Linear) -> Linear:
    biases = [part.bias for part in parts if part.bias is not None]
    _require(len(biases) in (0, len(parts)))
    weight, bias = stacked([part.weight for part in parts]), stacked(biases) if biases else None
    if weight is None or (biases and bias is None):
        raise _UnknownError
    return Linear(weight, bias)
