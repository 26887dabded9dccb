"""The suite of DeepSeek's sparse attention and its indexer, beside FlashMLA."""

import importlib
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.bench.suite import Case, Contender, Lineup, Shape, Suite
from tilewright.testing.invocation import PlainCall
from tilewright.testing.sparse import IndexExpectation, SparseExpectation
from tilewright.testing.sparse_caches import FORMATS, page_pitch

_PAGE = 64
_VALUE_DIM = 512
_DRAWN_AT_ONCE = 1 << 26  # Random numbers.

# FlashMLA of 2026-04.
_FLASH_MLA_MICROSECONDS = {
    "decode-64x1": 106.7,
    "decode-64x2": 210.1,
    "prefill-8k": 4260.0,
    "prefill-64k": 4585.0,
}


@dataclass(frozen=True, kw_only=True)
class SparseShape(Shape):
    indexer: bool = False  # Times `index_top_k`, in place of `sparse_attention`.
    requests: int = 1
    queries: int = 1  # In each request, as are the keys.
    keys: int
    heads: int
    top_k: int = 2048
    window: int | None = None  # So many more keys, from a cache of their own.
    layout: str | None = None
    dtype: torch.dtype = torch.bfloat16
    fast_accum: bool = False

    def __post_init__(self) -> None:
        layouts = ["indexer"] if self.indexer else ["v3.2", "v4"]
        if self.layout not in (None, *layouts):
            raise ValueError(f"layout is {self.layout!r}, but must be {' or '.join(layouts)}")
        if max(self.top_k, self.queries) > self.keys:
            raise ValueError(f"top_k and queries cannot exceed keys ({self.keys})")
        if self.indexer and self.window:
            raise ValueError("the indexer has no window")
        if self.fast_accum and not self.indexer:
            raise ValueError("fast_accum is only for the indexer")

    @property
    def tokens(self) -> int:
        return self.requests * self.queries

    @property
    def dim(self) -> int:
        return FORMATS[self.layout or ("indexer" if self.indexer else "v3.2")].dim

    def flops(self) -> float:
        if self.indexer:  # The queries are the last of their request's tokens.
            return 2.0 * self.tokens * (self.keys - (self.queries - 1) / 2) * self.heads * self.dim
        keys = self.top_k + (self.window or 0)
        return 2.0 * self.tokens * keys * self.heads * (self.dim + _VALUE_DIM)

    def traffic(self) -> float:
        unpicked = 0 if self.indexer else (1 - self.top_k / self.keys) ** self.queries
        return self._bytes(self.keys * (1 - unpicked))

    def footprint(self) -> float:
        return self._bytes(self.keys)

    def working_set(self) -> float:
        return self.traffic()

    def matmul_speed(self) -> float:
        return 2 if self.dtype.itemsize == 1 else 1

    def _bytes(self, keys: float) -> float:
        size, window = self.dtype.itemsize, self.window or 0
        key = FORMATS[self.layout].bytes if self.layout else self.dim * size
        head = self.dim * size + (4 if self.indexer else _VALUE_DIM * size)
        query = self.heads * head + 4 * (self.top_k + window)
        return self.requests * (keys + window) * key + self.tokens * query


class _Inputs:
    """Draws one shape's tensors. Each request has its own run of whole pages."""

    def __init__(self, shape: SparseShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._random: Any = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def normal(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, **self._random)

    def queries(self) -> Tensor:
        return self.normal(self.shape.tokens, self.shape.heads, self.shape.dim).to(self.shape.dtype)

    def cache(self, keys: int) -> Tensor:
        shape, pages = self.shape, self.shape.requests * -(-keys // _PAGE)
        width = FORMATS[shape.layout].bytes if shape.layout else shape.dim
        pitch = page_pitch(shape.layout, _PAGE) if shape.layout else _PAGE * width
        dtype = torch.uint8 if shape.layout else shape.dtype
        memory = torch.empty(pages, pitch, dtype=dtype, device=self.device)
        pool = memory[:, : _PAGE * width].view(pages, _PAGE, 1, width)
        every_slot = torch.arange(pages * _PAGE, device=self.device)
        for slots in every_slot.split(_DRAWN_AT_ONCE // shape.dim):
            new = self.normal(len(slots), shape.dim)
            tilewright.write_sparse_cache(new, pool, slots, layout=shape.layout)
        return pool

    def picks(self, keys: int, count: int) -> Tensor:
        """So many distinct slots of its own request for each query, in random order."""
        tokens = torch.arange(self.shape.tokens, device=self.device)
        positions = [
            torch.rand(len(part), keys, **self._random).topk(count).indices
            for part in tokens.split(max(_DRAWN_AT_ONCE // keys, 1))
        ]
        firsts = tokens // self.shape.queries * -(-keys // _PAGE) * _PAGE
        return (torch.cat(positions) + firsts[:, None]).int()

    def attention_calls(self, sets: int) -> list[PlainCall]:
        """Sets share the large cache, since each picks other keys of it."""
        shape, pool, calls = self.shape, self.cache(self.shape.keys), []
        for _ in range(sets):
            lists = (pool, self.picks(shape.keys, shape.top_k))
            options: dict[str, Any] = {"layout": shape.layout}
            if shape.window:
                options |= {"extra_cache": pool, "extra_indices": lists[1]}
                options["sinks"] = self.normal(shape.heads)
                lists = (self.cache(shape.window), self.picks(shape.window, shape.window))
            calls.append(PlainCall(tilewright.sparse_attention, (self.queries(), *lists), options))
        return calls

    def indexer_call(self) -> PlainCall:
        shape, pool = self.shape, self.cache(self.shape.keys)
        starts = torch.arange(0, shape.tokens + 1, shape.queries, device=self.device)
        visible = torch.arange(shape.keys - shape.queries, shape.keys, device=self.device) + 1
        table = torch.randperm(len(pool), **self._random).view(shape.requests, -1)
        indices = (x.int() for x in (starts, visible.repeat(shape.requests), table))
        tensors = (self.queries(), pool, self.normal(shape.tokens, shape.heads), *indices)
        options = {"top_k": shape.top_k, "layout": shape.layout, "fast_accum": shape.fast_accum}
        return PlainCall(tilewright.index_top_k, tensors, options)


@dataclass(frozen=True)
class _Judge:
    expectation: SparseExpectation | IndexExpectation

    def fault(self, out: Tensor, /, *, strict: bool) -> str | None:
        return self.expectation.fault(out)


def _flash_mla() -> Any:
    """Its module, or None if it is not installed."""
    try:
        return importlib.import_module("flash_mla")
    except ImportError:
        return None


def _by_flash_mla(shape: SparseShape, call: PlainCall) -> Any:
    """It decodes from an fp8 cache, and prefills from a plain one."""
    module, (q, pool, indices), options = _flash_mla(), call.inputs, call.options
    if not shape.layout:
        inputs = (q, pool.flatten(0, 1), indices[:, None], shape.dim**-0.5)
        return lambda: module.flash_mla_sparse_fwd(*inputs)[0]

    def by_request(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.unflatten(0, (shape.requests, -1))

    decode = partial(
        module.flash_mla_with_kvcache,
        *(by_request(q), pool, None, None, _VALUE_DIM, module.get_mla_metadata()[0]),
        is_fp8_kvcache=True,
        indices=by_request(indices),
        attn_sink=options.get("sinks"),
        extra_k_cache=options.get("extra_cache"),
        extra_indices_in_kvcache=by_request(options.get("extra_indices")),
    )
    return lambda: decode()[0].flatten(0, 1)


def _prepare(shape: SparseShape, lineup: Lineup, sets: int) -> Case:
    inputs = _Inputs(shape, lineup.device)
    if shape.indexer:
        calls = [inputs.indexer_call() for _ in range(sets)]
    else:
        calls = inputs.attention_calls(sets)
    contenders = lineup.ours(calls)
    if "flashmla" in lineup.peers and not shape.indexer and (shape.layout or not shape.window):
        contenders.append(Contender("flashmla", [_by_flash_mla(shape, call) for call in calls]))

    expect: Any = IndexExpectation if shape.indexer else SparseExpectation
    sample = sorted({0, shape.tokens // 2, shape.tokens - 1})
    return Case(
        contenders,
        cache(lambda: _Judge(expect(*calls[0].inputs, **calls[0].options, sample=sample))),
    )


SUITE = Suite(
    name="sparse",
    shape_type=SparseShape,
    prepare=_prepare,
    peers=lambda device: ["flashmla"] if device.type == "cuda" and _flash_mla() else [],
    probes={
        "cpu": SparseShape(name="probe", keys=1, heads=1, top_k=1),
        "cuda": SparseShape(name="probe", keys=128, heads=64, top_k=128, layout="v3.2"),
    },
    recorded={"flashmla": _FLASH_MLA_MICROSECONDS},
)
