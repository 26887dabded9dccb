"""The names, positions and defaults of flash-attn 2.8.3, its FlashAttention-3, and vLLM 0.36."""

import inspect

import pytest
import torch

from tilewright.integrations import flash_attn, flash_attn_3, sdpa, vllm

# A name stands for name=None, unless it has a default here or comes before the bar.
DEFAULTS = {
    **dict.fromkeys(("dropout_p", "softcap", "attention_chunk", "sm_margin", "num_splits"), 0),
    **dict.fromkeys(("max_seqlen_k_new", "kv_quant_mode"), 0),
    **dict.fromkeys(("causal", "deterministic", "return_attn_probs", "return_softmax_lse"), False),
    **dict.fromkeys(("has_softcap", "use_alibi_sqrt", "use_td", "is_causal", "enable_gqa"), False),
    **dict.fromkeys(("mm_prefix_clamp_sliding_window", "apply_router_weight_on_input"), False),
    **dict.fromkeys(("rotary_interleaved", "window_aware_segments"), True),
    **dict.fromkeys(("chunk_lookback", "global_num_experts"), -1),
    "window_size": (-1, -1),
    "activation": "silu",
    "qkv_dtype": torch.bfloat16,
}
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale k_descale v_descale"
BAND = "window_size attention_chunk softcap"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
TAIL_2 = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
TAIL_3 = f"softmax_scale causal qv {DESCALES} {BAND} num_splits pack_gqa deterministic sm_margin"

SIGNATURES = {
    flash_attn.flash_attn_func: f"q k v | {TAIL_2}",
    flash_attn.flash_attn_kvpacked_func: f"q kv | {TAIL_2}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv | {TAIL_2}",
    flash_attn.flash_attn_varlen_func: f"q k v {LENGTHS} | {TAIL_2} block_table",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} | {TAIL_2}",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen | {TAIL_2}",
    flash_attn.flash_attn_with_kvcache: f"""q k_cache v_cache | k v {CACHE} block_table
        softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits
        return_softmax_lse""",
    flash_attn_3.flash_attn_func: f"q k v | {TAIL_3}",
    flash_attn_3.flash_attn_qkvpacked_func: f"""qkv | softmax_scale causal {DESCALES} {BAND}
        deterministic num_heads_q sm_margin""",
    flash_attn_3.flash_attn_varlen_func: f"q k v {LENGTHS} | seqused_q seqused_k {TAIL_3}",
    flash_attn_3.flash_attn_with_kvcache: f"""q k_cache v_cache | k v qv {CACHE} page_table
        cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} softmax_scale causal
        {BAND} rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin
        return_softmax_lse""",
    flash_attn_3.flash_attn_combine: "out_partial lse_partial | out out_dtype",
    flash_attn_3.get_scheduler_metadata: """batch_size max_seqlen_q max_seqlen_k num_heads_q
        num_heads_kv headdim cache_seqlens | qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new
        cache_leftpad page_size max_seqlen_k_new causal window_size attention_chunk has_softcap
        num_splits pack_gqa sm_margin""",
    flash_attn_3.compile_flash_attn_varlen_func_from_specs: "q_shape k_shape v_shape q_dtype |",
    flash_attn_3.is_fa_version_supported: "fa_version |",
    flash_attn_3.fa_version_unsupported_reason: "fa_version |",
    vllm.unified_attention: f"""q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k
        softmax_scale causal window_size block_table softcap {DESCALES} | seq_threshold_3D
        num_par_softmax_segments softmax_segm_output softmax_segm_max softmax_segm_expsum
        alibi_slopes output_scale qq_bias sinks mm_prefix_range rswa_prefix_lens rswa_window
        use_alibi_sqrt kv_quant_mode k_scale_cache v_scale_cache chunk_lookback use_td
        mm_prefix_clamp_sliding_window window_aware_segments""",
    vllm.reshape_and_cache_flash: """key value key_cache value_cache slot_mapping kv_cache_dtype
        k_scale v_scale |""",
    vllm.merge_attn_states: """output prefix_output prefix_lse suffix_output suffix_lse | output_lse
        prefill_tokens_with_context output_scale""",
    vllm.fused_experts: """hidden_states w1 w2 topk_weights topk_ids | activation
        apply_router_weight_on_input global_num_experts expert_map quant_config""",
    sdpa.scaled_dot_product_attention: """query key value | attn_mask dropout_p is_causal scale
        enable_gqa""",
}
MIRRORED = [getattr(m, name) for m in (flash_attn, flash_attn_3, vllm, sdpa) for name in m.__all__]


@pytest.mark.parametrize(
    "function", MIRRORED, ids=lambda f: f"{f.__module__.rpartition('.')[2]}.{f.__name__}"
)
def test_names_positions_and_defaults(function):
    required, optional = (part.split() for part in SIGNATURES[function].split("|"))
    signature = inspect.signature(function)
    names = required + optional
    assert list(signature.parameters)[: len(names)] == names
    signature.bind(**dict.fromkeys(required))
    if function is not flash_attn_3.compile_flash_attn_varlen_func_from_specs:
        signature.bind(*names)
    defaults = DEFAULTS | ({"num_splits": 1} if function is flash_attn_3.flash_attn_func else {})
    found = {name: signature.parameters[name].default for name in optional}
    assert found == {name: defaults.get(name) for name in optional}


def test_every_keyword_of_vllms_varlen_function_is_taken():
    keywords = f"""q k v {LENGTHS} seqused_k q_v {TAIL_2} block_table return_softmax_lse out
        scheduler_metadata {DESCALES} num_splits output_scale fa_version s_aux cp_world_size cp_rank
        cp_tot_seqused_k mask_mod block_sparse_tensors aux_tensors aux_tensor_leading_dims
        dynamic_causal gather_kv_indices gather_kv_valid_length"""
    taken = inspect.signature(flash_attn_3.flash_attn_varlen_func).parameters
    assert set(keywords.split()) <= set(taken)


def test_vllms_warm_up_has_nothing_to_compile():
    shapes = dict.fromkeys(("q_shape", "k_shape", "v_shape"), (8, 2, 64))
    warm_up = flash_attn_3.compile_flash_attn_varlen_func_from_specs
    assert warm_up(**shapes, q_dtype=torch.bfloat16, causal=True, fa_version=4) is None


def test_vllms_questions_about_versions():
    assert flash_attn_3.FA2_AVAILABLE and flash_attn_3.FA3_AVAILABLE
    assert flash_attn_3.flash_attn_interface.is_fa_version_supported(4)
    for version in (2, 3, 4):
        assert flash_attn_3.is_fa_version_supported(version) is True
        assert flash_attn_3.fa_version_unsupported_reason(version) is None
    with pytest.raises(ValueError, match="fa_version is 1"):
        flash_attn_3.is_fa_version_supported(1)
