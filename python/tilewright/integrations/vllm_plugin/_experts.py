"""Expert layers, on `route` and `moe`. vLLM's runner keeps shared experts and collectives."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import tilewright as tw
from tilewright.integrations._inquiry import runs_experts
from tilewright.integrations.vllm_plugin import _forms, _schemes
from tilewright.integrations.vllm_plugin._linear import BLOCK

_GATES: dict[str, dict[str, Any]] = {
    "silu": {"activation": "silu"},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "swigluoai": {"interleaved": True, "limit": 7.0, "silu_alpha": 1.702, "up_offset": 1.0},
}
_GATE_SETTINGS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")


class Experts(FusedMoEMethodBase):
    def __init__(self, stock: Any, scale_suffix: str | None) -> None:
        super().__init__(stock.moe)
        self._stock, self._scale_suffix = stock, scale_suffix
        self.form = _forms.FP8 if scale_suffix else _forms.PLAIN

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        self._stock.create_weights(*arguments, **keywords)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It configures vLLM's kernels and its exchanges of tokens, and neither is in use."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def weights(self, layer: Any) -> tuple[str, _forms.Tensors, _forms.Tensors]:
        if (suffix := self._scale_suffix) is None:
            return self.form, [layer.w13_weight, None], [layer.w2_weight, None]
        gate_up_scale, down_scale = getattr(layer, "w13_" + suffix), getattr(layer, "w2_" + suffix)
        return self.form, [layer.w13_weight, gate_up_scale], [layer.w2_weight, down_scale]

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        if layer.expert_map is not None:  # Another rank's expert becomes -1, and adds nothing.
            topk_ids = layer.expert_map[topk_ids]
        gate_up, down, options = _forms.expert_operands(*self.weights(layer), x.shape[1])
        return tw.moe(x, gate_up, down, topk_ids, topk_weights, **options, **_options(layer))


class NarrowExperts(Experts):
    def __init__(self, stock: Any, scheme: _schemes.Scheme) -> None:
        super().__init__(stock, None)
        self._scheme, self.form = scheme, scheme.form

    def process_weights_after_loading(self, layer: Any) -> None:
        for prefix, widths in _matrices(layer):
            self._scheme.convert(layer, prefix, widths)

    def weights(self, layer: Any) -> tuple[str, _forms.Tensors, _forms.Tensors]:
        return self.form, _forms.stored(layer, "w13_"), _forms.stored(layer, "w2_")


def _options(layer: Any) -> dict[str, Any]:
    return {
        "gate_up_bias": getattr(layer, "w13_bias", None),
        "down_bias": getattr(layer, "w2_bias", None),
        **_GATES[layer.activation.value],
    }


def _matrices(layer: Any) -> list[tuple[str, list[int]]]:
    """How the names of each product's parameters begin, and the rows of what it has merged."""
    sizes = layer.moe_config
    return [("w13_", [sizes.intermediate_size_per_partition] * 2), ("w2_", [sizes.hidden_dim])]


def adopt(runner: Any) -> str | None:
    """Gives the layer our kernel, or else the reason that it keeps vLLM's."""
    layer = runner.routed_experts
    parallel = layer.moe_config.moe_parallel_config
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.use_all2all_kernels:
        return "tokens move between ranks"
    if parallel.enable_eplb:
        return "load balancing"
    if layer.activation.value not in _GATES:
        return f"activation {layer.activation.value}"
    for name in _GATE_SETTINGS:
        if getattr(layer, name, None) is not None:
            return name
    if layer.apply_router_weight_on_input:
        return "weights apply to inputs"

    try:
        method = _method(layer)
    except _schemes.UnknownError as reason:
        return str(reason)
    # vLLM fills MXFP4's padding with zeros, which add nothing, and pads the tokens to match.
    for size in () if method.form == "mxfp4" else ("hidden_dim", "intermediate_size_per_partition"):
        if getattr(layer.moe_config, size) != getattr(layer.moe_config, f"{size}_unpadded"):
            return "weights padded for vLLM's kernel"
    del layer.quant_method  # It may be a module, which only a module could replace.
    layer._replace_quant_method(method)
    return None


def _method(layer: Any) -> Experts:
    stock = layer.quant_method
    name = type(stock).__name__
    if name == "UnquantizedFusedMoEMethod":
        return Experts(stock, None)
    if name in ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod"):
        return Experts(stock, _block_scales(layer))
    return NarrowExperts(stock, _narrow_scheme(layer))


def _block_scales(layer: Any) -> str:
    """How the names of the scales end."""
    if list(getattr(layer, "weight_block_size", None) or ()) != BLOCK:
        raise _schemes.UnknownError("fp8 without 128 x 128 blocks")
    suffix = "weight_scale_inv" if hasattr(layer, "w13_weight_scale_inv") else "weight_scale"
    experts, rows, columns = layer.w13_weight.shape
    blocks = (experts, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
    if rows % (2 * BLOCK[0]) or getattr(layer, "w13_" + suffix).shape != blocks:
        raise _schemes.UnknownError("shards that cut fp8 blocks")
    return suffix


def _narrow_scheme(layer: Any) -> _schemes.Scheme:
    scheme, options = _schemes.recognise(layer), _options(layer)
    # Other checkpoints of gpt-oss may have parted its gate from its up.
    if "interleaved" in options and type(layer.quant_method).__name__ != "GptOssMxfp4MoEMethod":
        raise _schemes.UnknownError("gpt-oss's gate on other weights than its own")
    hidden = layer.moe_config.hidden_dim
    gate_up, down = (scheme.rehearse(layer, *matrix) for matrix in _matrices(layer))
    w_gate_up, w_down, scales = _forms.expert_operands(scheme.form, gate_up, down, hidden)
    x = torch.empty(1, hidden, dtype=layer.params_dtype, device="meta")
    device = next(layer.parameters()).device
    if not runs_experts(x, w_gate_up, w_down, layer.top_k, device, **scales, **options):
        raise _schemes.UnknownError(_schemes.no_kernel(scheme.form, x.dtype, device))
    return scheme


def adopt_router(router: Any) -> str | None:
    """Gives the router our kernel, or else the reason that it keeps vLLM's."""
    name = type(router).__name__
    if name not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"):
        return name
    if getattr(router, "num_fused_shared_experts", 0):
        return "shared experts among the routed"
    if getattr(router, "_hash_indices_table", None) is not None:
        return "routing by hash"
    experts, groups = router.global_num_experts, getattr(router, "num_expert_group", 1)
    if experts > 2048 or experts <= groups or experts % groups:
        return f"{experts} experts in {groups} groups"
    router._compute_routing = functools.partial(_route, router)
    return None


def _route(router: Any, x: Tensor, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    ids, weights = tw.route(
        logits,
        router.top_k,
        scoring=router.scoring_func,
        renormalize=router.renormalize,
        bias=getattr(router, "e_score_correction_bias", None),
        groups=getattr(router, "num_expert_group", None),
        top_groups=getattr(router, "topk_group", None),
        scale=getattr(router, "routed_scaling_factor", 1.0),
    )
    return weights, ids
