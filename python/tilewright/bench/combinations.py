"""Every combination of heads, types, page size and options in which models are served.

The sweep holds each against its plain twin, which has the same heads and step in bf16, with pages
of 16 and no option. A twin is held against its floor.
"""

import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from tilewright.bench import attention, paged
from tilewright.bench.attention import DenseShape
from tilewright.bench.attention_common import AttentionShape
from tilewright.bench.paged import PagedShape
from tilewright.bench.suite import Case, Lineup, Suite

Keys = Mapping[str, Any]  # Some of a shape's.


class Heads(NamedTuple):
    """A model's attention, as one GPU holds it."""

    name: str
    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None = None
    layers: Sequence[Keys] = ()  # The options of each kind of layer that has any.
    steps: Sequence[str] = ("decode", "draft", "prefill")
    length: int | None = None  # Of an encoder's input.


# The first three steps read pages. The others are dense calls, as in transformers.
_EVERY_STEP = ("decode", "draft", "prefill", "prompt", "token")
_LATENT_STEPS = ("decode", "draft")
_ENCODE = ("encode",)

_MODELS = (
    Heads("llama3-8b", 32, 8, 128, layers=[{"window": 4095}], steps=_EVERY_STEP),  # And Mistral.
    Heads("llama3-70b-tp8", 8, 1, 128),
    Heads("llama3-1b", 32, 8, 64),
    Heads("qwen2.5-7b", 28, 4, 128),
    Heads("qwen3-235b", 64, 4, 128),
    Heads("qwen3-next", 16, 2, 256),
    Heads("gemma2-27b", 32, 16, 128, layers=[{"softcap": 50.0}, {"softcap": 50.0, "window": 4095}]),
    Heads(
        "gemma-9b",  # Gemma 2's has softcap, and Gemma 3 12B the same heads and a short window.
        *(16, 8, 256),
        layers=[{"softcap": 50.0}, {"softcap": 50.0, "window": 4095}, {"window": 1023}],
        steps=_EVERY_STEP,
    ),
    Heads("gemma4-global", 8, 2, 512),
    Heads(
        "gptoss",
        *(64, 8, 64),
        layers=[{"sinks": True}, {"sinks": True, "window": 127}],
        steps=_EVERY_STEP,
    ),
    Heads("mimo-v2-flash", 64, 8, 192, 128, layers=[{"sinks": True, "window": 127}]),
    Heads("phi2", 32, 32, 80),
    Heads("phi3-mini", 32, 32, 96, layers=[{"window": 2046}], steps=_EVERY_STEP),
    Heads("falcon-7b", 71, 1, 64),
    Heads("falcon-rw-1b", 32, 32, 64, layers=[{"alibi": True}]),
    Heads("mpt-30b", 64, 64, 112, layers=[{"alibi": True}]),
    Heads("bloom-7b", 32, 32, 128, layers=[{"alibi": True}]),  # Without ALiBi, Llama 2 7B.
    Heads("deepseek-tp8", 16, 1, 576, 512, steps=_LATENT_STEPS),
    Heads("deepseek", 128, 1, 576, 512, steps=_LATENT_STEPS),
    Heads("deepseek-expanded", 16, 16, 192, 128, steps=("prompt",)),
    Heads("bert-large", 16, 16, 64, steps=_ENCODE, length=512),
    Heads("siglip-400m", 16, 16, 72, steps=_ENCODE, length=729),
    Heads("qwen2-vl", 16, 16, 80, steps=_ENCODE, length=4784),
    Heads("flux", 24, 24, 128, steps=_ENCODE, length=4608),
)

_WIDE = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_DENSE_TYPES: dict[str, Keys] = {
    **{name: {"dtype": dtype} for name, dtype in _WIDE.items()},
    "e4m3": {"dtype": _FP8["e4m3"], "scaled": True},
}
_PAGED_TYPES: dict[str, Keys] = _DENSE_TYPES | {
    f"{query}-{cache}": {"dtype": _WIDE[query], "cache_dtype": _FP8[cache], "scaled": True}
    for query, cache in product(_WIDE, _FP8)
}
# The first is the twin's. In a hybrid model, vLLM makes a page as large as a recurrent state.
_PAGES = (16, 1, 32, 64, 128, 256, 544)
_DRAFT_TOKENS = 8
_MOST_REQUESTS = 1024


class _Size(NamedTuple):
    """On a GPU, a call takes some 100 us or more, so that its launch counts for little."""

    context: int  # Of a request that is generating, unless twice the window is longer.
    cache_bytes: float  # That such requests read in bf16.
    prompt: int  # Likewise.
    flops: float  # Of the prompts, without a window.
    longest: int  # Windows and encoders' inputs are cut to this.


_SIZES = {"cuda": _Size(2048, 2**29, 4096, 2.5e11, 8192), "cpu": _Size(24, 1, 24, 1, 12)}


def _sized(model: Heads, step: str, layer: Keys, size: _Size) -> AttentionShape:
    """One kind of layer in bf16, with as many requests as make a call long enough."""
    keys = {key: getattr(model, key) for key in ("heads", "kv_heads", "dim", "value_dim")}
    keys |= {"name": "", "group": SUITE.name, **layer}
    least = 0
    if "window" in layer:
        keys["window"] = min(layer["window"], size.longest)
        least = 2 * (keys["window"] + 1)

    if step in ("prefill", "prompt", "encode"):
        seq = min(model.length, size.longest) if model.length else max(size.prompt, least)
        one = DenseShape(**keys, seq=seq, causal=step != "encode")
        count = math.ceil(size.flops / replace(one, window=None).flops())
        if step == "prefill":
            return PagedShape(**keys, requests=((count, seq, seq),))
        return replace(one, batch=count)

    q_len, kv_len = _DRAFT_TOKENS if step == "draft" else 1, least or size.context
    pool = "latent" if model.steps == _LATENT_STEPS else "token_major"
    alone = PagedShape(**keys, pool=pool, requests=((1, q_len, kv_len),))
    read = alone.keys_read(q_len, kv_len) * alone.key_bytes()
    count = min(math.ceil(size.cache_bytes / read), _MOST_REQUESTS)
    if step == "token":
        return DenseShape(**keys, batch=count, seq=1, kv_seq=kv_len, causal=True)
    return replace(alone, requests=((count, q_len, kv_len),))


def _masks(step: str, layer: Keys) -> dict[str, Keys]:
    """The masks that a step may come with, by name. A mask has no window beside it."""
    if step == "draft":
        return {"tree": {"tree": True}}
    if step in ("decode", "prefill") or "window" in layer:
        return {}
    masks: dict[str, Keys] = {"padding": {"causal": False, "padding": 5}}
    if step == "prompt":
        masks["documents"] = {"causal": False, "documents": 4}
    return masks | {f"{name}-float": {**keys, "float_mask": True} for name, keys in masks.items()}


class Combination(NamedTuple):
    model: str
    step: str
    options: str
    types: str
    page: int | None
    shape: AttentionShape


def _variants(model: Heads, step: str, size: _Size) -> Iterator[Combination]:
    """The first is the plain twin."""
    twin = None
    for layer in ({}, *model.layers):
        plain = _sized(model, step, layer, size)
        is_paged = isinstance(plain, PagedShape)
        masks: dict[str, Keys] = {"": {}, **_masks(step, layer)}
        types = _PAGED_TYPES if is_paged else _DENSE_TYPES
        for mask, kind, page in product(masks, types, _PAGES if is_paged else [None]):
            if not is_paged and kind == "e4m3" and (mask or model.dim % 16):
                continue  # No engine's fp8 kernel takes these, so no model is served so.
            options = "-".join(filter(None, [*layer, mask]))
            words = model.name, step, options, kind, f"page{page}" if page else ""
            name = "-".join(filter(None, words))
            keys = {**masks[mask], **types[kind], **({"page": page} if page else {})}
            shape = replace(plain, name=name, versus=twin, **keys)
            twin = twin or name
            yield Combination(model.name, step, options, kind, page, shape)


def every(device: torch.device) -> list[Combination]:
    size = _SIZES[device.type]
    return [
        one for model in _MODELS for step in model.steps for one in _variants(model, step, size)
    ]


def traits(one: Combination) -> set[Hashable]:
    """The things that meet in a combination, and together decide which code runs."""
    shape, step = one.shape, one.step
    widths = shape.dtype.itemsize, shape.kv_dtype.itemsize
    return {
        (one.model, step, widths[1]),
        (step, one.options, widths[1]),
        (shape.dim, one.options),
        (step, shape.dim, widths),
        (step, one.types),
        (step, one.page, widths),
        (shape.dim, one.page),
    }


def covering(combinations: Sequence[Combination]) -> list[Combination]:
    """The twins, and few others that between them have every trait."""
    chosen = {one.shape.name for one in combinations if not one.shape.versus}
    left = {one.shape.name: traits(one) for one in combinations}
    seen = set().union(*(left[name] for name in chosen))
    order = random.Random(0).sample(list(left), len(left))
    for wanted in range(max(map(len, left.values())), 0, -1):  # Those that add most go first.
        for name in order:
            if len(left[name] - seen) >= wanted:
                chosen.add(name)
                seen |= left[name]
    return [one for one in combinations if one.shape.name in chosen]


def suite_of(shape: AttentionShape) -> Suite[Any]:
    return paged.SUITE if isinstance(shape, PagedShape) else attention.SUITE


def _prepare(shape: AttentionShape, lineup: Lineup, sets: int) -> Case:
    return suite_of(shape).prepare(shape, lineup, sets)


SUITE = Suite(
    name="combinations", shape_type=AttentionShape, prepare=_prepare, peers=lambda _: [], probes={}
)
