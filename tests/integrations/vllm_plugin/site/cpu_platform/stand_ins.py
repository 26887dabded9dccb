"""In place of GPU code that vLLM chooses before the plugin replaces it, or runs beside ours."""

import functools
import importlib
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.quantization import fp8, moe_wna16
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a8_fp8,
)
from vllm.model_executor.models import deepseek_v2
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla import sparse_utils

from tilewright.integrations.vllm import merge_attn_states

NARROW_MODULES = (
    *("auto_awq", "auto_gptq", "modelopt", "moe_wna16", "mxfp4"),
    *(
        f"compressed_tensors.schemes.compressed_tensors_{scheme}"
        for scheme in ("wNa16", "w4a4_mxfp4", "w4a4_nvfp4", "w8a16_fp8")
    ),
    *(
        f"compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{scheme}"
        for scheme in ("wna16", "wna16_marlin", "w4a4_nvfp4")
    ),
)


class AsOnGpu:
    """So that expert layers get a GPU's routers, and stay opaque to the compiler."""

    def is_cpu(self):
        return False

    def get_device_capability(self):
        return DeviceCapability(9, 0)

    def __getattr__(self, name):
        return getattr(current_platform, name)


class UnusedPrefill(SimpleNamespace):
    pass


def unused_kernel(*_, **__):
    return SimpleNamespace(input_quant_key=lambda: None)


def without_narrow_kernels():
    """Modules and names that a release lacks are passed over."""
    marlin = {"wna16": WNA16MoEBackend.MARLIN, "mxfp4": Mxfp4MoeBackend.MARLIN, "nvfp4": None}
    choices = {f"select_{kind}_moe_backend": (each, None) for kind, each in marlin.items()}
    choices |= {f"init_{x}_linear_kernel": unused_kernel() for x in ("mxfp4", "nvfp4", "wfp8_a16")}
    choices["choose_mp_linear_kernel"] = unused_kernel
    for name in NARROW_MODULES:
        if importlib.util.find_spec(path := f"vllm.model_executor.layers.quantization.{name}"):
            found = vars(importlib.import_module(path))
            for function in choices.keys() & found.keys():
                found[function] = lambda *_, choice=choices[function], **__: choice


def gather_latents(src_cache, dst, block_table, cu_seq_lens, seq_starts=None, starts=None, **_):
    page, bounds = src_cache.shape[1], cu_seq_lens.tolist()
    for request, first in enumerate((starts if seq_starts is None else seq_starts).tolist()):
        keys = first + torch.arange(bounds[request + 1] - bounds[request])
        rows = src_cache[block_table[request, keys // page], keys % page]
        dst[bounds[request] : bounds[request + 1]] = rows


def find_slots(requests, table, keys, BLOCK_SIZE, NUM_TOPK_TOKENS, BLOCK_N):
    """With the demands of vLLM's kernel."""
    assert requests.dtype == table.dtype == keys.dtype == torch.int32
    assert keys.shape == (len(requests), NUM_TOPK_TOKENS)
    assert (NUM_TOPK_TOKENS % BLOCK_N, BLOCK_N.bit_count()) == (0, 1)
    pages = table[requests[:, None], keys // BLOCK_SIZE]
    return (pages * BLOCK_SIZE + keys % BLOCK_SIZE).where(keys != -1, -1)


def round_rows(x, *_, **__):
    """To e4m3, with a power of two as each row's scale."""
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-10).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn), scale


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def unpinned(function):
    def call(*arguments, **keywords):
        with Unpinned():
            return function(*arguments, **keywords)

    return call


@functools.cache
def install():
    FixFunctionalizationPass.__call__ = lambda *_: None  # It is for vLLM's compiled operators.
    fp8.init_fp8_linear_kernel = compressed_tensors_w8a8_fp8.init_fp8_linear_kernel = unused_kernel
    router_factory.current_platform = moe_runner.current_platform = AsOnGpu()
    moe_wna16.current_platform = AsOnGpu()
    without_narrow_kernels()
    fp8.select_fp8_moe_backend = lambda **_: (None, None)
    mla_attention.get_mla_prefill_backend = lambda *_, **__: UnusedPrefill
    builder = mla_attention.MLACommonMetadataBuilder
    builder.build = unpinned(builder.build)
    mla_attention.merge_attn_states = merge_attn_states
    mla_attention.mask_empty_context = lambda *_: None  # Ours gives an LSE of -inf there anyway.
    _custom_ops.gather_and_maybe_dequant_cache = gather_latents
    sparse_utils.triton_convert_req_index_to_global_index = find_slots
    deepseek_v2.per_token_group_quant_fp8 = round_rows
    if hasattr(mla_attention, "cpu_ops"):
        mla_attention.cpu_ops.gather_mla_context_cache_cpu = gather_latents
