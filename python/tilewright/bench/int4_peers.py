"""How the gemm suite calls other libraries' int4 kernels. None is charged for its repacking."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from tilewright import PackedWeights, _packing
from tilewright.bench.suite import Call, Contender
from tilewright.testing import Product

_TORCH_K_TILES = 8  # Of 16 values each, in one step of its kernel. That is the most.


def _octets(weights: PackedWeights, *, even_first: bool) -> Tensor:
    """[N, K / 2], with even k in the low nibble or else in the high one."""
    even, odd = _packing.unpack(weights.codes, weights.k).unflatten(1, (-1, 2)).unbind(2)
    low, high = (even, odd) if even_first else (odd, even)
    return torch.bitwise_or(low, high << 4)


def _as_gptq(weights: PackedWeights) -> Tensor:
    """int32 [K / 8, N], in column-major order."""
    return _octets(weights, even_first=True).view(torch.int32).T


def _offsets(weights: PackedWeights, center: int) -> Tensor:
    """What must be added to (code - center) * scale."""
    zeros = 8 if weights.zeros is None else weights.zeros.to(weights.scales.dtype)
    return (center - zeros) * weights.scales


def _by_torch(x: Tensor, weights: PackedWeights) -> Call:
    codes = torch._convert_weight_to_int4pack(_octets(weights, even_first=False), _TORCH_K_TILES)
    scales_and_offsets = torch.stack((weights.scales, _offsets(weights, 8)), dim=-1)
    return partial(torch._weight_int4pack_mm, x, codes, weights.group_size, scales_and_offsets)


def _by_machete(x: Tensor, weights: PackedWeights) -> Call:
    ops = importlib.import_module("vllm._custom_ops")
    types = importlib.import_module("vllm.scalar_type").scalar_types
    symmetric = weights.zeros is None
    b_type = types.uint4b8 if symmetric else types.uint4
    return partial(
        ops.machete_mm,
        x,
        ops.machete_prepack_B(_as_gptq(weights), x.dtype, b_type, x.dtype),
        b_type,
        b_group_scales=weights.scales,
        b_group_zeros=None if symmetric else _offsets(weights, 0),
        b_group_size=weights.group_size,
    )


def _by_marlin(x: Tensor, weights: PackedWeights) -> Call:
    if weights.zeros is not None:
        raise NotImplementedError("it is timed only without zero points")
    ops = importlib.import_module("vllm._custom_ops")
    types = importlib.import_module("vllm.scalar_type").scalar_types
    marlin = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    (n, k), none = weights.shape, x.new_empty(0, dtype=torch.int32)
    return partial(
        marlin.apply_gptq_marlin_linear,
        x,
        ops.gptq_marlin_repack(_as_gptq(weights).contiguous(), none, k, n, 4),
        marlin.marlin_permute_scales(weights.scales, k, n, weights.group_size),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin.marlin_make_workspace_new(x.device),
        wtype=types.uint4b8,
        output_size_per_partition=n,
        input_size_per_partition=k,
        is_k_full=True,
    )


PEERS: dict[str, Callable[[Tensor, PackedWeights], Call]] = {
    "torch-int4": _by_torch,
    "machete": _by_machete,
    "marlin": _by_marlin,
}


def installed() -> list[str]:
    """Those that a GPU has. All but torch's come with vLLM."""
    return [*PEERS] if find_spec("vllm") else ["torch-int4"]


def contender(name: str, problems: Sequence[Product]) -> Contender:
    """It is refused, with the reason, if it cannot be loaded or cannot launch."""
    try:
        calls = [PEERS[name](*problem.arguments) for problem in problems]
        calls[0]().sum().item()  # A launch that has failed unchecked raises in the next one.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        return Contender(name, [], refusal=f"{type(error).__name__}: {reason}")
    return Contender(name, calls)
