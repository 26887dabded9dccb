"""The launches that are verified. docs/kernels/blackwell.md lists them, and what they leave out.

They are small, as the proof follows every thread. Ragged sums end at a multiple of 16, because the
verifier cannot put TMA's zeros into a result.
"""

import math
import struct
from dataclasses import replace

from recording import Case, Tensor

HALF, BFLOAT, FLOAT = "float16", "bfloat16", "float32"
RELU = 1


def by_columns(dtype, *shape):
    """Its last two dimensions lie the other way round in memory."""
    *outer, rows, columns = shape
    return Tensor(dtype, shape, (*[rows * columns] * len(outer), 1, rows))


# The self-test


def stage(name, dim, dtype=BFLOAT):
    left = (128, dim) if name == "qk" else (128, 128)
    out = (128, 128) if name == "qk" else (128, dim)
    tensors = {"left": Tensor(dtype, left), "right": Tensor(dtype, (128, dim))}
    reference = f"return left.float() @ right.float(){'.t()' if name == 'qk' else ''}"
    return Case("selftest", name, tensors | {"out": Tensor(FLOAT, out)}, reference)


def softmax_stage(dtype, votes):
    scores = {name: Tensor(FLOAT, (128, 384)) for name in ("left", "out")}
    tensors = scores | {"right": Tensor(dtype, (0, 0))}
    return Case("selftest", "softmax", tensors, votes=votes, first_cta_only=True)


# GEMM


def gemm(operator, a, b, out_dtype, result="product", *, card=None, **more):
    out = Tensor(out_dtype, (*a.shape[:-1], b.shape[-1] // (2 if "gated" in more else 1)))
    reference = (
        result and f"product = a.float() @ b.float(); return ({result}).to(torch.{out_dtype})"
    )
    arguments = {"a": a, "b": b, "out": out, **more}
    return Case("gemm", f"blackwell.{operator}", arguments, reference, **card or {})


def linear(operator, m, n, k, result="product", **more):
    return gemm(operator, Tensor(BFLOAT, (m, k)), by_columns(BFLOAT, k, n), BFLOAT, result, **more)


def grouped(operator, ends, rows, n, k, dtype, out_dtype, **card):
    arguments = {
        "a": Tensor(dtype, (rows, k)),
        "b": by_columns(dtype, len(ends), k, n),
        "offsets": Tensor("int32", (len(ends),), values=ends),
        "out": Tensor(out_dtype, (rows, n)),
    }
    groups = enumerate(zip((0, *ends), ends, strict=False))
    parts = [f"a[{i}:{j}].float() @ b[{group}].float()" for group, (i, j) in groups if i < j]
    parts += [f"a.new_zeros({rows - ends[-1]}, {n}).float()"] * (ends[-1] < rows)
    reference = f"return torch.cat([{', '.join(parts)}]).to(torch.{out_dtype})"
    return Case("grouped_gemm", f"blackwell.{operator}", arguments, reference, **card)


TWO_STAGES = {"shared_memory": 64 * 1024}

# Attention


def attention(dtype, heads, kv_heads, queries, keys, dim, *, causal, batch=1, **more):
    lengths = {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    lengths["out"] = lengths["q"]
    tensors = {name: Tensor(dtype, (batch, *sizes, dim)) for name, sizes in lengths.items()}
    operator = f"blackwell.d{64 if dim <= 64 else 128}.m256n128"
    return Case("attention", operator, tensors | {"causal": int(causal)}, **more)


def products(dtype, heads, kv_heads, queries, keys, dim, *, causal, **more):
    """Attention around the plain softmax, whose result can be proved."""
    (scale,) = struct.unpack("f", struct.pack("f", math.log2(math.e) / math.sqrt(dim)))
    reference = f"""
        if {1 < kv_heads < heads}:
            own = torch.arange({heads}, device=q.device) // {heads // kv_heads}
            k, v = k.index_select(1, own), v.index_select(1, own)
        p = (q.float() @ k.float().transpose(2, 3) * {scale}).exp2()
        if {causal}:
            position = torch.arange({keys - queries}, {keys}, device=q.device).unsqueeze(1)
            p = torch.where(torch.arange({keys}, device=q.device) <= position, p, 0.0)
        return (p @ v.float()).to(q.dtype)"""
    sizes = (dtype, heads, kv_heads, queries, keys, dim)
    return attention(*sizes, causal=causal, reference=reference, plain_softmax=True, **more)


# With their results. The slowest come first, so that the workers end together.
VERIFIED = {
    "attention-d64-both-consumers": products(HALF, 2, 1, 65, 144, 64, causal=False),
    "attention-d64-causal-tiles": products(BFLOAT, 2, 1, 2, 32, 64, causal=True, batch=2),
    "attention-d128-causal": products(BFLOAT, 2, 1, 2, 144, 128, causal=True),
    "attention-d96": products(HALF, 1, 1, 3, 48, 96, causal=False),
    "gemm-tiles": linear("m128n128", 20, 264, 144, card=TWO_STAGES),
    "gemm-tall": linear("m256n128", 250, 8, 16),
    "gemm-pair": linear("m128n128.pair", 36, 136, 80, card={"processors": 2}),
    "gemm-batch-mn-major": gemm(
        "m128n128", by_columns(HALF, 2, 8, 80), Tensor(HALF, (2, 80, 72)), FLOAT
    ),
    "gemm-epilogue": gemm(
        "m128n128",
        Tensor(HALF, (5, 32)),
        by_columns(HALF, 32, 72),
        HALF,
        "0.5 * product + bias.float() + 2 * c",
        alpha=0.5,
        bias=Tensor(HALF, (72,)),
        c=Tensor(FLOAT, (5, 72)),
        beta=2,
    ),
    "grouped-ragged": grouped("m256n128", (0, 3, 3, 21, 22, 22), 26, 72, 80, HALF, FLOAT),
    "grouped-by-tma": grouped("m128n128", (16, 16, 32), 32, 72, 16, BFLOAT, BFLOAT),
    **{f"pv-d{dim}": stage("pv", dim) for dim in (512, 256, 64)},
    "pv-d128": stage("pv", 128, HALF),
    **{f"qk-d{dim}": stage("qk", dim) for dim in (576, 256, 96, 64)},
    "qk-d128": stage("qk", 128, HALF),
}

# Only their synchronisation. These are the attention kernels as they are shipped.
RACE_FREE = {
    "attention-d128-skipped-blocks": attention(BFLOAT, 1, 1, 129, 129, 128, causal=True),
    "attention-d128-rescaling": attention(HALF, 1, 1, 1, 257, 128, causal=False, votes=False),
    "attention-d64-rescaling": attention(BFLOAT, 1, 1, 5, 130, 64, causal=True, votes=False),
    "attention-d64-tiles": attention(HALF, 2, 2, 1, 7, 64, causal=False),
    "gemm-two-ctas": linear("m128n128", 130, 136, 72, "", card={"processors": 2}),
    "gemm-gated": linear("m128n128", 20, 192, 8, "", gated=1, activation=RELU),
    "grouped-two-ctas": replace(
        grouped("m128n128", (5, 5, 7, 25), 27, 72, 8, BFLOAT, BFLOAT, processors=2), reference=""
    ),
    "softmax-bf16": softmax_stage(BFLOAT, votes=True),
    "softmax-fp16-rescaling": softmax_stage(HALF, votes=False),
}
