"""Ways to state a case once, for dense, packed and paged attention alike."""

import torch

from tilewright.testing import Spec, dense_problem, packed_problem, paged_problem
from tilewright.testing.memory import bits
from tilewright.testing.oracle import by_head
from tilewright.testing.problem import type_name

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
TUNED_DIMS = [(64, 64), (128, 128), (256, 256), (192, 128)]
WIDE_DIMS = [(512, 512), (576, 512)]


def label(value):
    """A readable test id for a parameter."""
    if isinstance(value, torch.dtype):
        return type_name(value)
    return "x".join(map(str, map(label, value))) if isinstance(value, tuple) else str(value)


def sized(device, *, cpu, gpu):
    """The same test does less work on a CPU."""
    return cpu if device.type == "cpu" else gpu


def spec_of(device, dims=(128, 128), **fields):
    return Spec(device=device, dim=dims[0], value_dim=dims[1], **fields)


def build(kind, lengths, spec, **options):
    """A problem with a request for each (q_len, kv_len). Dense ones all take the last's."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    options.setdefault("causal", False)
    if kind == "dense":
        return dense_problem(len(lengths), q_lens[-1], kv_lens[-1], spec, **options)
    builder = packed_problem if kind == "packed" else paged_problem
    return builder(q_lens, kv_lens, spec, **options)


def assign(problem, name, values):
    """Overwrites q, k or v, but for its poison.

    `values` is a number, or a function of one request's row indices [rows,1,1] and its present
    values [rows,heads,dim].
    """
    tensor = by_head(getattr(problem, name), problem)
    for number, request in enumerate(problem.requests()):
        start, length = request[:2] if name == "q" else request[2:]
        index = torch.arange(length, device=tensor.device)
        batch, row = torch.full_like(index, number * (problem.kind == "dense")), start + index
        if problem.kind == "paged" and name != "q":
            page = problem.indices[2][number, index // tensor.shape[2]].long()
            index, batch = index[page >= 0], page[page >= 0]
            row = index % tensor.shape[2]
        old = bits(tensor)[batch, :, row].view(tensor.dtype).float()
        new = values(index[:, None, None], old) if callable(values) else values
        bits(tensor)[batch, :, row] = bits((old * 0 + new).to(tensor.dtype))


def set_first_column(problem, name, values):
    """Overwrites column 0 with a function of the row indices, which steers the logits."""
    first = torch.arange(getattr(problem, name).shape[-1], device=problem.q.device) == 0
    assign(problem, name, lambda index, old: torch.where(first, values(index), old))


def ramp(kind, lengths, device, **options):
    """Q = 0 and V[j] = j, so an output is the mean index of the keys that its row sees."""
    problem = build(kind, lengths, Spec(device=device, dtype=FP16, heads=2), **options)
    assign(problem, "q", 0.0)
    assign(problem, "v", lambda index, _: index)
    return problem


def normal(shape, device, dtype=FP32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def uniform(shape, device, low, high, seed=2):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return (low + (high - low) * values).to(device)
