"""What vLLM's compiler sees of our kernels: opaque operators, of a call or two each.

Those of torch.ops.tilewright would do, but tracing their checks for every layer slows start-up.
These take a layer's own parameters, and their shapes follow from a line each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

import tilewright as tw
from tilewright.integrations.vllm_plugin import _forms
from tilewright.integrations.vllm_plugin._attention import PagedImpl
from tilewright.integrations.vllm_plugin._forms import Tensors

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("tilewright_vllm", "DEF")
ATTENTION = "tilewright_vllm::append_attention"
"""Like vLLM's own attention, it reads a step's metadata, so piecewise graphs must end at it."""
INDEXER = "tilewright_vllm::index_top_k"
"""So must they at this."""
_INDEXER_WORKSPACE = 256 << 20
_FEW_TOKENS = 64
"""Past this, a norm is a launch of its own, so two calls that need the same one should share it."""
_FEW_ROWS, _FEW_ROUTED_TOKENS = 32, 4
"""Up to here, to widen fp8 weights takes less time than to round their inputs."""


def _operator(
    fake: Callable[..., Any], writes: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """The function becomes an operator while it is traced, and is otherwise called directly."""

    def define(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilewright_vllm::{name}", fake, lib=_LIBRARY)
        operator = getattr(torch.ops.tilewright_vllm, name).default

        def call(*arguments: Any) -> Any:
            return operator(*arguments) if torch.compiler.is_compiling() else function(*arguments)

        return cast(Function, functools.update_wrapper(call, function, ("__doc__",), ()))

    return define


def _widens_weights(x: Tensor, most_rows: int) -> bool:
    return len(x) <= most_rows and x.is_cuda and x.dtype == torch.bfloat16


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _product(x: Tensor, form: str, weights: list[Tensor], gated: bool, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weights[0]) // (2 if gated else 1)))


@_operator(_product)
def linear(
    x: Tensor,
    form: str,
    weights: Tensors,
    gated: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: Tensor | None,
    eps: float,
) -> Tensor:
    """residual + rms_norm(x) @ weights.T + bias, or SwiGLU of that."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    b, scale = _forms.right_operand(form, weights, x.shape[-1])
    x_scale = None
    if scale is not None and form == _forms.FP8 and not _widens_weights(rows, _FEW_ROWS):
        block = (1, -1 if scale.shape[1] == b.shape[1] else 128)  # By token or by block, to match.
        rows, x_scale = tw.quantize(rows, block, norm_weight=norm, norm_eps=eps)
        norm = None
    out = tw.gemm(
        rows.contiguous(),
        b,
        bias=bias if type(bias) is Tensor or bias is None else bias.data,
        c=residual,
        activation="silu" if gated else None,
        a_scale=x_scale,
        b_scale=scale,
        gated=gated,
        norm_weight=norm,
        norm_eps=eps,
        out_dtype=x.dtype,
    )
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


@_operator(_like_first)
def block_fp8_mlp(
    x: Tensor, gate_up: Tensors, down: Tensors, residual: Tensor | None, norm: Tensor, eps: float
) -> Tensor:
    """residual + a SwiGLU MLP of rms_norm(x), whose hidden values go to memory only as fp8."""
    if _widens_weights(x, _FEW_ROWS):
        hidden = linear(x, _forms.FP8, gate_up, True, None, None, norm, eps)
        return linear(hidden, _forms.FP8, down, False, None, residual, None, 0.0)
    rows, scale = tw.quantize(x, norm_weight=norm, norm_eps=eps)
    b, b_scale = _forms.right_operand(_forms.FP8, gate_up, x.shape[1])
    assert isinstance(b, Tensor)
    options: dict[str, Any] = {"a_scale": scale, "b_scale": b_scale, "activation": "silu"}
    rows, scale = tw.gemm_quantize(rows, b, gated=True, **options)
    b, b_scale = _forms.right_operand(_forms.FP8, down, rows.shape[1])
    return tw.gemm(rows, b, c=residual, a_scale=scale, b_scale=b_scale, out_dtype=x.dtype)


@_operator(_like_first)
def routed_experts(
    x: Tensor,
    w_router: Tensor,
    form: str,
    gate_up: Tensors,
    down: Tensors,
    top_k: int,
    renormalize: bool,
    residual: Tensor | None,
    norm: Tensor | None,
    eps: float,
) -> Tensor:
    """residual + SwiGLU experts of rms_norm(x), chosen by the softmax of its router's logits."""
    if len(x) > _FEW_TOKENS:
        x, norm = tw.rms_norm(x, norm, eps=eps), None
    w_gate_up, w_down, options = _forms.expert_operands(form, gate_up, down, x.shape[1])
    options["weight_only"] |= form == _forms.FP8 and _widens_weights(x, _FEW_ROUTED_TOKENS)
    return tw.routed_moe(
        x,
        tw.gemm(x, w_router.T, norm_weight=norm, norm_eps=eps),
        w_gate_up,
        w_down,
        top_k,
        renormalize=renormalize,
        norm_weight=norm,
        norm_eps=eps,
        residual=residual,
        **options,
    )


@_operator(_like_first)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    out = x.new_empty(x.shape)
    tw.rms_norm(rows, weight, eps=eps, weight_offset=offset, out=out.view(rows.shape))
    return out


@_operator(_like_first, writes=("residual",))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Adds x [T,H] to `residual` in place, and normalises the sum."""
    return tw.rms_norm(x, weight, eps=eps, residual=residual, out=x.new_empty(x.shape))


@_operator(lambda *_: None, writes=("output",))
@eager_break_during_capture
@maybe_transfer_kv_layer
def append_attention(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    output: Tensor,
    layer_name: str,
) -> None:
    """All that lies between a layer's QKV product and its output product."""
    step, layer, cache, _ = get_attention_context(layer_name)
    if step is None:  # vLLM is measuring memory, and has no cache yet.
        output.zero_()
        return
    impl: PagedImpl = layer.impl
    counts = (impl.num_heads, impl.num_kv_heads, impl.num_kv_heads)
    q, k, v = qkv.view(-1, sum(counts), impl.head_size).split_with_sizes(counts, dim=1)
    k_cache, v_cache = impl.caches(cache)
    tw.append_attention(
        q,
        k,
        v,
        k_cache,
        v_cache,
        step.query_start_loc,
        step.seq_lens,
        impl.table(cache, step),
        positions=positions,
        cos_sin=cos_sin,
        interleaved=interleaved,
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=eps,
        out=output.view(q.shape),
        **impl.options,
        **impl.scales(layer),
    )


@_operator(lambda *_: None, writes=("picks",))
@eager_break_during_capture
def index_top_k(
    q: Tensor, k: Tensor | None, weights: Tensor, picks: Tensor, layer_name: str
) -> None:
    """Stores the new keys, unless vLLM has, and lists each token's best keys in `picks`."""
    step, _, cache, _ = get_attention_context(layer_name)
    if step is None:  # vLLM is measuring memory, so it must see the most that a call takes.
        q.new_empty(_INDEXER_WORKSPACE, dtype=torch.uint8)
        return
    tokens, cache = step.num_actual_tokens, cache.unsqueeze(2)
    if k is not None:
        tw.write_sparse_cache(k[:tokens], cache, step.slot_mapping[:tokens], layout="indexer")
    requests = step.query_start_loc, step.visible, step.table()
    # vLLM's own indexer sums on fp8 tensor cores too.
    options: dict[str, Any] = {"layout": "indexer", "fast_accum": True, "out": picks[:tokens]}
    tw.index_top_k(q[:tokens], cache, weights[:tokens], *requests, picks.shape[1], **options)
