"""4-bit weights: what checkpoints may hold, and the packed form that the products take."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tilewright import _packing

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_USUAL_ZERO = 8


class _Format(NamedTuple):
    groups: tuple[int, ...]
    scale_types: tuple[torch.dtype, ...]


_FORMATS = {
    "int4": _Format((32, 64, 128), (*_WIDE_FLOATS, _E4M3, torch.float8_e5m2, _E8M0)),
    "mxfp4": _Format((32,), (_E8M0, torch.uint8)),
    "nvfp4": _Format((16,), (_E4M3,)),
}

PARTS = ("codes", "scales", "zeros", "global_scale", "order")
"""The fields of PackedWeights that are tensors."""


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """4-bit weights [N, K] or [E, N, K], for `gemm`, `grouped_gemm`, `moe` and `routed_moe`.

    `pack_weights`, `from_gptq` and `from_awq` make them. The constructor only puts them together
    again, as `PackedWeights(w.format, w.k, **w.tensors())`. That copies nothing and checks nothing,
    so a module can keep the tensors as buffers and do it in `forward`, compiled or not. Their
    layout may change between releases.
    """

    format: str
    k: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.k))

    @property
    def group_size(self) -> int:
        groups = self.scales.shape[-2]
        return self.k // groups if groups else _FORMATS[self.format].groups[0]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """Those that these weights have, by the constructor's keywords."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def map(self, function: Callable[[Tensor], Any]) -> "PackedWeights":
        """With `function` of each tensor in its place, such as `Tensor.clone`."""
        parts = {name: function(tensor) for name, tensor in self.tensors().items()}
        return PackedWeights(self.format, self.k, **parts)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedWeights":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device, not {device!r}: for a type, use dequantize")
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def expert(self, index: int) -> "PackedWeights":
        """One matrix of [E, N, K], as a view."""
        if self.codes.dim() != 3:
            raise ValueError(f"the weights have shape {list(self.shape)}, with no experts")
        parts = self.tensors()
        for name, tensor in parts.items():
            if tensor.dim() == (2 if name in ("global_scale", "order") else 3):
                parts[name] = tensor.expand(len(self.codes), *tensor.shape[1:])[index]
        return PackedWeights(self.format, self.k, **parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The true values, [N, K] or [E, N, K]."""
        if dtype not in _WIDE_FLOATS:
            raise ValueError(f"dtype is {dtype}, but must be {_either(_WIDE_FLOATS)}")
        values = torch.empty(self.shape, dtype=dtype, device=self.device)
        work = torch.float64 if torch.float64 in (dtype, self.scales.dtype) else torch.float32
        for expert, rows in () if values.is_meta else _packing.slices(self.shape):
            matrix = self.expert(*expert) if expert else self
            true = matrix._true_values(rows, work).to(dtype)
            if matrix.order is None:
                values[expert][rows] = true
            else:
                values[expert][rows].index_copy_(1, matrix.order.long(), true)
        return values

    def _true_values(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Of one matrix, with the columns in their packed order."""

        def by_group(tensor: Tensor) -> Tensor:
            return tensor[:, rows].T[..., None].to(dtype)

        codes = _packing.unpack(self.codes[rows], self.k)
        codes = codes.reshape(len(codes), -1, self.group_size)
        if self.format == "int4":
            zeros = _USUAL_ZERO if self.zeros is None else by_group(self.zeros)
            return ((codes.to(dtype) - zeros) * by_group(self.scales)).flatten(1)
        table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=dtype, device=self.device)
        scales = by_group(self.scales.view(_FORMATS[self.format].scale_types[0]))
        values = (table[codes.int()] * scales).flatten(1)
        if self.global_scale is None:
            return values
        return values * self.global_scale.expand(len(self.codes))[rows, None]

    def __getstate__(self) -> dict[str, Any]:
        """pickle cannot load a tensor of fp8, so such scales travel as bytes."""
        scales = self.scales.view(torch.uint8) if self.scales.itemsize == 1 else self.scales
        return vars(self) | {"scales": (scales, self.scales.dtype)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scales, dtype = state["scales"]
        vars(self).update(state, scales=scales.view(dtype))

    def __repr__(self) -> str:
        return (
            f"PackedWeights({self.format}, shape={list(self.shape)}, "
            f"group_size={self.group_size}, device={self.device})"
        )

    @staticmethod
    def from_gptq(
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None,
        *,
        g_idx: Tensor | None = None,
        v2: bool = False,
    ) -> "PackedWeights":
        """Packs a 4-bit GPTQ layer. With a leading E on each tensor, it packs that many.

        Args:
            qweight: int32 [K / 8, N].
            scales: [K / G, N].
            qzeros: int32 [K / G, N / 8], or None for a symmetric layer.
            g_idx: [K]. The group of each k, for activation order.
            v2: The checkpoint's format is "gptq_v2", whose zeros are not stored less one.
        """
        _require_matrices("qweight", qweight, torch.int32, "K/8,N")
        *experts, words, n = qweight.shape
        shape = (*experts, n, 8 * words)
        _require_scales(scales, "int4", shape, qweight, by_group=True)
        zeros = None
        if qzeros is not None:
            _require_packed_zeros(qzeros, scales)
            zeros = (_packing.nibbles(qzeros)[..., :n] + (0 if v2 else 1)) & 15

        def read(expert: tuple[int, ...], rows: slice) -> Tensor:
            return _packing.nibbles(qweight[expert][:, rows].T)

        return _assemble("int4", shape, read, scales, _unless_usual(zeros), g_idx=g_idx)

    @staticmethod
    def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> "PackedWeights":
        """Packs a 4-bit AWQ layer of the version "gemm". With a leading E, it packs that many.

        Args:
            qweight: int32 [K, N / 8].
            scales: [K / G, N].
            qzeros: int32 [K / G, N / 8].
        """
        _require_matrices("qweight", qweight, torch.int32, "K,N/8")
        *experts, k, words = qweight.shape
        shape = (*experts, 8 * words, k)
        _require_scales(scales, "int4", shape, qweight, by_group=True)
        _require_packed_zeros(qzeros, scales)

        def read(expert: tuple[int, ...], rows: slice) -> Tensor:
            return _packing.awq_nibbles(qweight[expert][:, rows.start // 8 : rows.stop // 8]).T

        return _assemble("int4", shape, read, scales, _unless_usual(_packing.awq_nibbles(qzeros)))


def pack_weights(
    codes: Tensor,
    scales: Tensor,
    *,
    format: str,
    zeros: Tensor | None = None,
    global_scale: float | Tensor | None = None,
    g_idx: Tensor | None = None,
) -> PackedWeights:
    """Lays 4-bit weights out for the kernels, on their own device. No value is rounded.

    Args:
        codes: uint8 [N, K / 2] or [E, N, K / 2], with even k in the low nibble.
        scales: [N, K / G] or [E, N, K / G].
        format: What a weight's true value is.
            "int4": (code - zero) * scale. G is 32, 64, 128 or K, and scales have any float type.
            "mxfp4": e2m1(code) * scale. G is 32, and scales are e8m0, or uint8 with those bits.
            "nvfp4": e2m1(code) * scale * global_scale. G is 16, and scales are e4m3.
        zeros: For int4: uint8, in the scales' shape. Without it, every zero is 8.
        global_scale: For nvfp4. A tensor broadcasts to [N] or [E, N]. It is kept as fp32.
        g_idx: [K] or [E, K]. The group of each k, where that is not k // G.
    """
    if not isinstance(format, str) or format not in _FORMATS:
        raise ValueError(f"format is {format!r}, but must be {_either(map(repr, _FORMATS))}")
    _require_matrices("codes", codes, torch.uint8, "N,K/2")
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    _require_scales(scales, format, shape, codes, by_group=False)
    if zeros is not None:
        _require_format("zeros", format, "int4")
        _require("zeros", zeros, [torch.uint8], codes.device)
        _require_shape("zeros", zeros, scales.shape, "that of scales")
        zeros = zeros.mT
    if global_scale is not None:
        _require_format("global_scale", format, "nvfp4")
        global_scale = _global_scale(global_scale, shape[:-1], codes.device)

    def read(expert: tuple[int, ...], rows: slice) -> Tensor:
        return _packing.nibbles(codes[expert][rows])

    return _assemble(format, shape, read, scales.mT, zeros, global_scale, g_idx)


def _assemble(
    format: str,
    shape: Sequence[int],
    read: _packing.Reader,
    scales: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None = None,
    g_idx: Tensor | None = None,
) -> PackedWeights:
    """Scales and zeros are [K / G, N], after any E."""
    order = None if g_idx is None else _order(g_idx, shape, scales)
    codes = _packing.pack(read, shape, order, scales.device)
    # As bytes, 8-bit scales are safe from Module.half() and its like.
    scales = scales.detach() if format == "int4" else scales.detach().view(torch.uint8)
    zeros = None if zeros is None else _copy(zeros)
    return PackedWeights(format, shape[-1], codes, _copy(scales), zeros, global_scale, order)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not is_fake(tensor)


def _unless_usual(zeros: Tensor | None) -> Tensor | None:
    """A symmetric checkpoint stores its zeros too, and kernels are faster without them."""
    usual = zeros is not None and _has_values(zeros) and bool((zeros == _USUAL_ZERO).all())
    return None if usual else zeros


def _order(g_idx: Tensor, shape: Sequence[int], scales: Tensor) -> Tensor | None:
    """The values of k, sorted by group. None if they are in that order already."""
    *experts, _, k = shape
    _require("g_idx", g_idx, [torch.int32, torch.int64], scales.device)
    by_expert = experts and g_idx.dim() == 2
    _require_shape("g_idx", g_idx, *(((*experts, k), "[E,K]") if by_expert else ((k,), "[K]")))
    if k == 0:
        return None
    groups, order = g_idx.sort(stable=True)
    if _has_values(g_idx):
        count = scales.shape[-2]
        usual = torch.arange(k, device=g_idx.device) // (k // count)
        if (groups != usual).any():
            raise ValueError(
                f"g_idx must name each of the {count} groups {k // count} times, but does not"
            )
        if (g_idx == usual).all():
            return None
    return order.int().contiguous()


def _global_scale(scale: object, rows: Sequence[int], device: torch.device) -> Tensor:
    if isinstance(scale, Real):
        if not math.isfinite(scale) or abs(float(scale)) > torch.finfo(torch.float32).max:
            raise ValueError(f"global_scale is {scale}, but must be finite in float32")
        return torch.tensor(float(scale), dtype=torch.float32, device=device)
    if not isinstance(scale, Tensor):
        raise TypeError(f"global_scale must be a float or a tensor, not {type(scale).__name__}")
    _require("global_scale", scale, _WIDE_FLOATS, device if scale.dim() else scale.device)
    sizes = zip(reversed(scale.shape), reversed(rows), strict=False)
    if scale.dim() > len(rows) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"global_scale has shape {list(scale.shape)}, but must broadcast to "
            f"{'[E,N]' if len(rows) == 2 else '[N]'} = {list(rows)}"
        )
    return _copy(scale.to(device, torch.float32))


def _either(choices: Any) -> str:
    *others, last = (str(each).removeprefix("torch.") for each in choices)
    return f"{', '.join(others)} or {last}" if others else last


def _require(
    name: str, tensor: object, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse or nested, but must be a plain tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} has dtype {_either([tensor.dtype])}, but must be {_either(dtypes)}"
        )
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the codes")


def _require_shape(name: str, tensor: Tensor, shape: Sequence[int], layout: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must have {layout} = {list(shape)}"
        )


def _require_matrices(name: str, tensor: Tensor, dtype: torch.dtype, sides: str) -> None:
    _require(name, tensor, [dtype])
    if tensor.dim() not in (2, 3):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be [{sides}] or [E,{sides}]"
        )


def _require_format(name: str, format: str, owner: str) -> None:
    if format != owner:
        raise ValueError(f"{name} is given, but must be left out for {format}: only {owner} has it")


def _require_scales(
    scales: Tensor, format: str, shape: Sequence[int], codes: Tensor, *, by_group: bool
) -> None:
    """They are [K / G, N] if `by_group`, and otherwise [N, K / G], after any E."""
    *experts, n, k = shape
    sizes, dtypes = _FORMATS[format]
    _require("scales", scales, dtypes, codes.device)
    others = list(scales.shape)
    groups = others.pop(-2 if by_group else -1) if scales.dim() == len(shape) else None
    if groups is None or others != [*experts, n]:
        sides = ("E",) * len(experts) + (("K/G", "N") if by_group else ("N", "K/G"))
        raise ValueError(
            f"scales has shape {list(scales.shape)}, but must be [{','.join(sides)}] "
            f"for weights of shape {list(shape)}"
        )
    whole_rows = ("K",) if format == "int4" else ()
    if all(groups * size != k for size in sizes) and not (whole_rows and groups == 1 and k):
        raise ValueError(
            f"scales has shape {list(scales.shape)}, with {groups} groups along K = {k}, "
            f"but a group of {format} must hold {_either(sizes + whole_rows)} weights"
        )


def _require_packed_zeros(qzeros: Tensor, scales: Tensor) -> None:
    _require("qzeros", qzeros, [torch.int32], scales.device)
    *groups, n = scales.shape
    layout = "[E,K/G,N/8]" if scales.dim() == 3 else "[K/G,N/8]"
    _require_shape("qzeros", qzeros, (*groups, -(-n // 8)), layout)
