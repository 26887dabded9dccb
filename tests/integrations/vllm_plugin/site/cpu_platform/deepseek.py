"""In place of the compiled kernels that surround DeepSeek's sparse attention in vLLM 0.36.

The sparse attention and the indexer themselves have no stand-in.
"""

import torch
from torch.nn import functional
from vllm import _cpu_ops
from vllm.model_executor.layers import mhc
from vllm.models.deepseek_v4.cpu import cpu_compressor, model
from vllm.models.deepseek_v32 import attention
from vllm.v1.attention.ops import metadata

import tilewright as tw
from cpu_platform.stand_ins import round_rows


def turned(x, cos_sin, sign=1):
    """RoPE on the last 64 dims of [T,D] or [T,H,D], in adjacent pairs."""
    cos, sin = cos_sin.float().view(len(x), *[1] * (x.dim() - 2), 64).chunk(2, -1)
    pairs = torch.complex(x[..., -64::2].float(), x[..., -63::2].float())
    pairs = torch.view_as_real(pairs * torch.complex(cos, sign * sin))
    return torch.cat((x[..., :-64].float(), pairs.flatten(-2)), -1).to(x.dtype)


def turned_halves(x, cos_sin):
    """RoPE on the first 64 dims, where i pairs with i + 32."""
    pairs = turned(torch.stack((x[..., :32], x[..., 32:64]), -1).flatten(-2), cos_sin)
    return torch.cat((pairs[..., ::2], pairs[..., 1::2], x[..., 64:]), -1)


def normed(x, weight, eps):
    return functional.rms_norm(x.float(), x.shape[-1:], None, eps) * weight


def store(keys, cache, page, slots, layout):
    tw.write_sparse_cache(keys, cache.view(len(cache), page, 1, -1), slots, layout=layout)


def v32_embedding(tokens, table, chain_weight, eps):
    return table[tokens], normed(table[tokens], chain_weight, eps)


def v32_keys(positions, q, q_norm, q_eps, kv, kv_norm, kv_eps, k_pe, table, *index, **caches):
    k, weight, bias, eps, index_table, _ = index
    if caches["slot_mapping"] is not None:
        keys = torch.cat((normed(kv, kv_norm, kv_eps), turned(k_pe, table[positions])), 1)
        store(keys, caches["mla_kv_cache"], 64, caches["slot_mapping"], None)
        k = turned_halves(
            functional.layer_norm(k, [128], weight, bias, eps), index_table[positions]
        )
        store(k, caches["indexer_k_cache"], 64, caches["indexer_slot_mapping"], "indexer")
    return normed(q, q_norm, q_eps)


def v32_queries(positions, q_pe, table, q, index_table, _, __, weights, *scales, **___):
    codes, scale = round_rows(turned_halves(q, index_table[positions]))
    return codes, weights * scale[..., 0] * scales[0] * scales[1], turned(q_pe, table[positions])


def v4_keys(q, kv, positions, cache, slots, table, heads, eps, page):
    store(turned(kv, table[positions]), cache, page, slots, "v4")
    padded = functional.pad(normed(q, 1, eps), (0, 0, 0, heads - q.shape[1]), value=torch.nan)
    return turned(padded, table[positions]).to(q.dtype)


def v4_queries(positions, q, table, codes, weights, softmax_scale, head_scale, folded):
    codes[:], scale = round_rows(turned(q, table[positions]))
    folded[:] = weights * scale[..., 0] * softmax_scale * head_scale


def save_states(kv, gate, bias, positions, states, slots):
    rows = torch.cat((kv, gate + bias[positions % len(bias)]), 1)
    states[slots // states.shape[1], slots % states.shape[1]] = rows


def compress(states, pooled, positions, slots, weight, eps, table, cache, page, ratio):
    pooled, positions, slots = (each[slots >= 0] for each in (pooled, positions, slots))
    if len(slots) == 0:
        return
    rows = states[pooled // states.shape[1], pooled % states.shape[1]].unflatten(2, (2, -1))
    if ratio == 4:  # The group before gives one half of its channels, and this group the other.
        rows = torch.cat((rows[:, :4].chunk(2, 3)[0], rows[:, 4:].chunk(2, 3)[1]), 1)
    absent = (pooled < 0).unsqueeze(2)
    shares = rows[:, :, 1].masked_fill(absent, -torch.inf).softmax(1)
    keys = normed((rows[:, :, 0].masked_fill(absent, 0) * shares).sum(1), weight, eps)
    layout = "v4" if keys.shape[1] == 512 else "indexer"
    store(turned(keys, table[positions + 1 - ratio]), cache, page, slots, layout)


def mix_streams(_, x, weight, scale, base, norm_eps, eps):
    shares = (normed(x.flatten(1), 1, norm_eps) @ weight.T * scale + base).sigmoid() + eps
    return (shares.unsqueeze(2) * x).sum(1).to(x.dtype)


def find_requests(starts, out, *_):
    requests = torch.repeat_interleave(starts.diff().long())
    return out[: len(requests)].copy_(requests)


def only_shared_experts(shared_experts, **_):
    return lambda hidden_states, **_: shared_experts(hidden_states)


def install(patch):
    patch.setattr(attention, "fused_norm_rope", v32_keys)
    patch.setattr("vllm.models.deepseek_v32.nvidia.model.fused_embed_norm", v32_embedding)
    patch.setattr(attention, "fused_q", v32_queries)
    patch.setattr(_cpu_ops, "fused_qnorm_rope_kv_insert_cpu", v4_keys)
    patch.setattr(_cpu_ops, "fused_indexer_q_rope_quant_cpu", v4_queries)
    patch.setattr(
        _cpu_ops, "inverse_gptj_rope_o_proj_cpu", lambda x, at, table, _: turned(x, table[at], -1)
    )
    patch.setattr(_cpu_ops, "bmm_cpu", lambda out, a, b, *_: torch.bmm(a, b.mT, out=out))
    patch.setattr(torch.ops._C, "convert_weight_packed", torch.clone, raising=False)
    patch.setattr(cpu_compressor, "save_partial_states_cpu", save_states)
    patch.setattr(cpu_compressor, "compress_norm_rope_store_cpu", compress)
    patch.setattr(cpu_compressor, "compress_norm_rope_store_indexer_cpu", compress)
    for op in (mhc.MHCPreOp, mhc.MHCPostOp):
        patch.setattr(op, "forward", op.forward_native)
    patch.setattr(mhc.HCHeadOp, "forward", mix_streams)
    patch.setattr(metadata, "compute_token_to_req_indices", find_requests)
    patch.setattr(model, "FusedMoEFactory", only_shared_experts)
