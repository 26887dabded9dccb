"""Random shapes for every suite, of the kinds that real models and servers make.

Only shapes that a peer can run on an H100 are drawn. That leaves out softcap, fp8 caches, latent
decode and fp8 experts.
"""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice

import torch

from tilewright.bench.architectures import DECODERS, ENCODERS, Decoder
from tilewright.bench.attention import DenseShape
from tilewright.bench.gemm import GemmShape
from tilewright.bench.grouped import GroupedShape
from tilewright.bench.moe import LayerShape
from tilewright.bench.paged import PagedShape
from tilewright.bench.suite import Shape

_MOST_TOKENS = 16_384
# A shape with more arithmetic, or more bytes, is drawn again.
_LIMITS = {"cuda": (8e12, 4e9), "cpu": (2e9, 1.1e8)}
_LENGTHS_IN_A_BATCH = 12


class _Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, low: int, high: int) -> int:
        """Every doubling is as likely as any other. A third of the sizes are powers of two."""
        size = round(low * (high / low) ** self.random())
        return max(1 << (size.bit_length() - 1), low) if self.chance(1 / 3) else int(size)

    def half_type(self) -> torch.dtype:
        return torch.float16 if self.chance(0.2) else torch.bfloat16

    def decoder(self, wanted: Callable[[Decoder], object] = bool) -> tuple[Decoder, int]:
        """A model, and the number of GPUs that share it."""
        model = self.choice([model for model in DECODERS if wanted(model)])
        return model, self.choice(model.splits)

    def window(self, model: Decoder) -> int | None:
        """A model counts the query's own key in its window."""
        return model.window - 1 if model.window and self.chance(0.6) else None


def _share(model: Decoder, gpus: int) -> Decoder:
    """What one GPU holds under tensor parallelism."""
    return model._replace(
        name=model.name + f"-tp{gpus}" * (gpus > 1),
        heads=model.heads // gpus,
        kv_heads=max(model.kv_heads // gpus, 1),
        width=model.width // gpus,
        vocabulary=model.vocabulary // gpus,
    )


def _encoder_product(dice: _Dice) -> GemmShape:
    model = dice.choice(ENCODERS)
    hidden, width, length = model.hidden, model.width, dice.choice(model.lengths)
    layers = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden)}
    layers |= {"up": (width, hidden), "down": (hidden, width)}
    layer, (n, k) = dice.choice(list(layers.items()))
    m = length * dice.size(1, max(_MOST_TOKENS // length, 1))
    return GemmShape(name=f"{model.name}-{layer}", m=m, n=n, k=k)


def _decoder_product(dice: _Dice) -> GemmShape:
    model = _share(*dice.decoder(lambda model: not model.value_dim))
    hidden = model.hidden
    if dice.chance(0.08):  # Only the last token of a request needs its logits.
        m = dice.size(1, 512)
        return GemmShape(name=f"{model.name}-logits", m=m, n=model.vocabulary, k=hidden)
    layers = {
        "qkv": ((model.heads + 2 * model.kv_heads) * model.dim, hidden),
        "out": (hidden, model.heads * model.dim),
    }
    if model.experts:
        layers["router"] = (model.experts, hidden)
    else:
        layers |= {"up": (2 * model.width, hidden), "down": (hidden, model.width)}
    layer, (n, k) = dice.choice(list(layers.items()))
    return GemmShape(name=f"{model.name}-{layer}", m=dice.size(1, _MOST_TOKENS), n=n, k=k)


def _gemm(dice: _Dice) -> Shape:
    shape = _encoder_product(dice) if dice.chance(0.15) else _decoder_product(dice)
    quantized = not shape.name.endswith(("logits", "router")) and dice.chance(0.4)
    if quantized and shape.n % 128 == 0 and shape.k % 128 == 0:
        scales = dice.choice(["block", "block", "block", "line", "tensor"])
        m = shape.m + -shape.m % 4 if scales == "block" else shape.m  # cuBLAS takes no other.
        return replace(shape, group="fp8", m=m, dtype=torch.float8_e4m3fn, scales=scales)
    b_order = "row" if dice.chance(0.15) else "column"
    return replace(shape, group="16-bit", dtype=dice.half_type(), b_order=b_order)


def _grouped(dice: _Dice) -> Shape:
    model, gpus = dice.decoder(lambda model: model.experts)
    rows, groups = dice.size(1, _MOST_TOKENS) * model.top_k, model.experts
    if gpus > 1 and dice.chance(0.5):  # Each GPU holds whole experts.
        model = model._replace(name=f"{model.name}-ep{gpus}")
        rows, groups = -(-rows // gpus), groups // gpus
    else:
        model = _share(model, gpus)
    layers = {"up": (2 * model.width, model.hidden), "down": (model.hidden, model.width)}
    layer, (n, k) = dice.choice(list(layers.items()))
    name = f"{model.name}-{layer}"
    return GroupedShape(name=name, group="bf16", groups=groups, rows=rows, n=n, k=k)


def _moe(dice: _Dice) -> Shape:
    model = _share(*dice.decoder(lambda model: model.experts))
    return LayerShape(
        name=model.name,
        group="bf16",
        tokens=dice.size(1, _MOST_TOKENS),
        experts=model.experts,
        top_k=model.top_k,
        hidden=model.hidden,
        width=model.width,
    )


def _running(dice: _Dice, q_len: int) -> list[tuple[int, int, int]]:
    """Requests that are generating, with contexts that scatter around a usual one."""
    count, usual = dice.size(1, 512), dice.size(256, 32_768)
    contexts = [round(usual * dice.lognormvariate(0, 0.7)) for _ in range(_LENGTHS_IN_A_BATCH)]
    if dice.chance(0.15):  # Samples of one prompt.
        contexts = [usual]
    counts = Counter(dice.choices(contexts, k=count))
    return [(count, q_len, q_len + context) for context, count in counts.items()]


def _prompts(dice: _Dice) -> list[tuple[int, int, int]]:
    """Some follow a cached prefix, or an earlier chunk."""
    count = dice.size(1, 8)
    q_lens = [dice.size(32, _MOST_TOKENS // count) for _ in range(count)]
    return [(1, q_len, q_len + dice.size(128, 32_768) * dice.chance(0.4)) for q_len in q_lens]


def _paged(dice: _Dice) -> Shape:
    model = _share(*dice.decoder(lambda model: not model.value_dim))
    (step,) = dice.choices(["decode", "speculative", "mixed", "prefill"], [9, 2, 5, 4])
    requests = []
    if step != "prefill":
        requests += _running(dice, dice.randint(2, 6) if step == "speculative" else 1)
    if step in ("mixed", "prefill"):
        requests += _prompts(dice)
    return PagedShape(
        name=model.name,
        group=step,
        heads=model.heads,
        kv_heads=model.kv_heads,
        dim=model.dim,
        dtype=dice.half_type(),
        window=dice.window(model),
        requests=tuple(requests),
        page=dice.choice([16, 16, 16, 16, 1, 32, 64, 128, 256]),
        pool=dice.choice(["token_major", "token_major", "head_major"]),
    )


def _encoder_attention(dice: _Dice) -> Shape:
    model = dice.choice(ENCODERS)
    length = dice.choice(model.lengths)
    return DenseShape(
        name=model.name,
        group="encoder",
        heads=model.heads,
        dim=model.hidden // model.heads,
        dtype=dice.half_type(),
        batch=dice.size(1, max(4 * _MOST_TOKENS // length, 1)),
        seq=length,
        kv_seq=model.text if dice.chance(0.4) else None,
    )


def _attention(dice: _Dice) -> Shape:
    if dice.chance(0.3):
        return _encoder_attention(dice)
    (step,) = dice.choices(["prefill", "chunk", "decode"], [7, 1, 2])
    model = _share(*dice.decoder(lambda model: step == "prefill" or not model.value_dim))
    seq = 1 if step == "decode" else dice.size(32, _MOST_TOKENS)
    return DenseShape(
        name=model.name,
        group=step,
        heads=model.heads,
        kv_heads=model.kv_heads,
        dim=model.dim,
        value_dim=model.value_dim,
        dtype=dice.half_type(),
        causal=True,
        window=dice.window(model),
        batch=dice.size(1, min(2 * _MOST_TOKENS // seq, 64)),
        seq=seq,
        kv_seq=None if step == "prefill" else seq + dice.size(128, 32_768),
    )


# Attention comes last, as cuDNN may take a second to prepare for each of its shapes.
_DRAWS = {"gemm": _gemm, "grouped": _grouped, "moe": _moe, "paged": _paged, "attention": _attention}
_TURNS = (*_DRAWS, "gemm", "paged", "attention", "gemm", "grouped")


def draw(seed: int, count: int, device: torch.device) -> dict[str, list[Shape]]:
    """Shapes by suite. A larger count gives the same ones, and more."""
    most_flops, most_bytes = _LIMITS[device.type]
    found: dict[str, list[Shape]] = {}
    for number, suite in enumerate(islice(cycle(_TURNS), count), 1):
        dice = _Dice(f"{seed} {number}")
        shape = _DRAWS[suite](dice)
        while shape.flops() > most_flops or shape.footprint() > most_bytes:
            shape = _DRAWS[suite](dice)
        found.setdefault(suite, []).append(replace(shape, name=f"{number}-{shape.name}"))
    return found
