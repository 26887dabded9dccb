"""DeepSeek's caches in plain PyTorch, byte for byte as the engines write them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.testing.memory import bits, guarded, poisoned

_E4M3 = torch.float8_e4m3fn
_E8M0 = torch.tensor([*(2.0**n for n in range(-127, 128)), math.nan], dtype=torch.float64)
_PAGE_MULTIPLE = 576  # vLLM and SGLang pad V4's pages to this.


class Format(NamedTuple):
    """A key's dims, how many of them are e4m3, how many share a scale, and its bytes."""

    dim: int
    coded: int
    group: int
    bytes: int


FORMATS = {
    "v3.2": Format(576, 512, 128, 656),
    "v4": Format(512, 448, 64, 584),
    "indexer": Format(128, 128, 128, 132),
}


def page_pitch(layout: str, page_size: int) -> int:
    """The bytes from one page to the next, in the engines."""
    size = page_size * FORMATS[layout].bytes
    return size + -size % _PAGE_MULTIPLE if layout == "v4" else size


def encode(keys: Tensor, layout: str, *, round_scales: bool = True) -> Tensor:
    """Keys [pages, P, D] as bytes [pages, P, 1, bytes]. V4's scales are always powers of two."""
    form = FORMATS[layout]
    groups = keys[..., : form.coded].float().unflatten(-1, (-1, form.group))
    amax = groups.nan_to_num(0, 0, 0).abs().amax(dim=-1, keepdim=True)
    least = amax.double().clamp(min=448e-4)
    powers = _E8M0.to(keys.device)
    exponents = torch.bucketize(least, 448 * powers[:-1])
    scales = powers[exponents] if round_scales or layout == "v4" else least / 448
    quotients = groups / scales.float()
    codes = quotients.clamp(-448, 448).where(groups.isfinite(), math.nan).to(_E4M3)
    codes = codes.flatten(-2).view(torch.uint8)
    tail = keys.bfloat16().contiguous().view(torch.uint8)[..., 2 * form.coded :]

    if layout == "v4":
        stored = torch.nn.functional.pad(exponents[..., 0], (0, 1)).to(torch.uint8)
    else:
        stored = scales[..., 0].float().contiguous().view(torch.uint8)
    if layout == "v3.2":
        return torch.cat([codes, stored, tail], dim=-1)[:, :, None]
    pages = torch.cat([torch.cat([codes, tail], dim=-1).flatten(1), stored.flatten(1)], dim=1)
    return pages.view(*keys.shape[:2], 1, form.bytes)


def token_bytes(cache: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes of each slot's codes, scales and rotary dims. Of a dense cache they are views."""
    form, (pages, page_size) = FORMATS[layout], cache.shape[:2]
    if layout == "v3.2":
        codes, scales, tail = cache[:, :, 0].split([512, 16, 128], dim=-1)
        return codes, scales, tail
    width = 2 * form.dim - form.coded
    flat = cache.flatten(1)
    data = flat[:, : page_size * width].view(pages, page_size, width)
    scales = flat[:, page_size * width :].view(pages, page_size, form.bytes - width)
    return data[..., : form.coded], scales, data[..., form.coded :]


def decode(cache: Tensor, layout: str | None, slots: Tensor) -> Tensor:
    """The true values of the keys in these slots, in fp64."""
    places = (slots.long() // cache.shape[1], slots.long() % cache.shape[1])
    if layout is None:
        return bits(cache)[:, :, 0][places].view(cache.dtype).double()
    codes, scales, tail = (part[places].contiguous() for part in token_bytes(cache, layout))
    if layout == "v4":
        factors = _E8M0.to(cache.device)[scales[..., :7].long()]
    else:
        factors = scales.view(torch.float32).double()
    values = codes.view(_E4M3).double() * factors.repeat_interleave(FORMATS[layout].group, dim=-1)
    if layout == "indexer":
        return values
    return torch.cat([values, tail.view(torch.bfloat16).double()], dim=-1)


def in_memory(cache: Tensor, memory: str = "contiguous") -> Tensor:
    """A copy amid poison: in one of memory.LAYOUTS, or "padded_pages" for a gap after each."""
    if memory != "padded_pages":
        return guarded(cache, memory)
    page = math.prod(cache.shape[1:])
    pitch = (page // _PAGE_MULTIPLE + 1) * _PAGE_MULTIPLE
    padded = poisoned((len(cache), pitch), cache.dtype, cache.device)
    return padded[:, :page].view(cache.shape).copy_(cache)


def cache_of(
    keys: Tensor, layout: str | None, memory: str = "contiguous", *, round_scales: bool = True
) -> Tensor:
    """A cache that holds keys [pages, P, D]."""
    whole = encode(keys, layout, round_scales=round_scales) if layout else keys[:, :, None]
    return in_memory(whole, memory)
