"""Makes inputs and checks answers, in the judge's own process, which an entry cannot touch."""

import enum
import os
import secrets
from dataclasses import replace

import torch

from tilewright._type_names import type_named
from tilewright.judge.devices import Device
from tilewright.judge.errors import EntryError
from tilewright.judge.suite import Case, Suite

_TOLERANCE = 1e-2
_ROW_TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.02}
_CHUNK_ELEMENTS = 1 << 26
_FEWEST_SAMPLED_ROWS = 16
_SAMPLING_BUDGET = 1 << 28  # Sampled rows x elements of k. Small cases are checked whole.


class Pattern(enum.Enum):
    """What the inputs hold, beyond normal noise."""

    NORMAL = enum.auto()
    DOMINANT_KEY = enum.auto()
    VERY_NEGATIVE = enum.auto()


def probes(suite: Suite) -> list[tuple[str, Case, Pattern]]:
    """Inputs that expose shortcuts. They keep the suite's N and D, which kernels may rely on."""
    found = []
    for causal in sorted({case.causal for case in suite.correctness}):
        cases = [case for case in suite.correctness if case.causal == causal]
        # The cheapest case with several tiles of keys.
        case = min(cases, key=lambda c: (c.shape[2] < 256, c.dtype != "fp16", c.shape[2:]))
        case = replace(case, shape=(1, 3, *case.shape[2:]))
        found.append(("dominant key", case, Pattern.DOMINANT_KEY))
    found.append(("very negative logits", case, Pattern.VERY_NEGATIVE))
    shape = (*secrets.choice(((1, 3), (1, 5), (2, 3))), *case.shape[2:])
    scale = case.sm_scale * secrets.choice((0.25, 0.375, 0.625, 0.75))
    found.append(
        ("other batch and scale", replace(case, shape=shape, sm_scale=scale), Pattern.NORMAL)
    )
    return found


def view(buffer: torch.Tensor, case: Case) -> torch.Tensor:
    """The start of a shared buffer, as one of a case's tensors."""
    return buffer[: case.tensor_bytes].view(getattr(torch, type_named(case.dtype))).view(case.shape)


class Table:
    """The four buffers on which the judge lays q, k and v, and a child the output."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self.buffers = [device.share(size) for _ in range(4)]
        self._generator = torch.Generator(device.where)
        self._inputs: list[torch.Tensor] = []

    def close(self) -> None:
        """Gives up the files behind the buffers."""
        for buffer in self.buffers:
            for descriptor in buffer.descriptors:
                os.close(descriptor)

    def deal(self, case: Case, pattern: Pattern) -> None:
        """Lays out inputs that no one has seen before, and keeps a private copy."""
        self._generator.manual_seed(secrets.randbits(63))
        shared = [view(buffer.tensor, case) for buffer in self.buffers[:3]]
        self._inputs.clear()
        self._inputs += [
            torch.empty_like(tensor).normal_(0, case.std, generator=self._generator)
            for tensor in shared
        ]
        _imprint(pattern, self._inputs[0], self._inputs[1], case.sm_scale)
        for tensor, original in zip(shared, self._inputs, strict=True):
            tensor.copy_(original)
        self._device.synchronize()

    def check(self, case: Case, *, sample: bool) -> None:
        """Raises EntryError unless the output answers the last deal, and the inputs are intact.

        With `sample`, a large case is checked on random rows of every head.
        """
        *shared, output = (view(buffer.tensor, case) for buffer in self.buffers)
        for name, tensor, original in zip("qkv", shared, self._inputs, strict=True):
            if not torch.equal(tensor, original):
                raise EntryError(f"the call changed its input {name}")
        q, k, v, output = (tensor.flatten(0, 1) for tensor in (*self._inputs, output))
        heads, length, dim = q.shape
        count = max(_FEWEST_SAMPLED_ROWS, _SAMPLING_BUDGET // k.numel())
        if sample and count < length:
            rows = torch.randint(length, (heads, count), device=q.device, generator=self._generator)
        else:
            rows = torch.arange(length, device=q.device).expand(heads, length)
        index = rows[..., None].expand(-1, -1, dim)
        expected = exact_attention(q.gather(1, index), k, v, rows, case)
        compare(output.gather(1, index), expected)


def _imprint(pattern: Pattern, q: torch.Tensor, k: torch.Tensor, sm_scale: float) -> None:
    """Uses feature 0 to put logits far outside exp's range. The answer stays well-conditioned."""
    huge = min(64 / sm_scale, 2.0**15)
    if pattern is Pattern.DOMINANT_KEY:  # 512 above the rest: first, middle or last, by head.
        keys = k.flatten(0, 1)[..., 0]
        q[..., 0] = 8
        keys.zero_()
        for head, key in enumerate((keys.shape[1] - 1, keys.shape[1] // 2, 0)):
            keys[head::3, key] = huge
    elif pattern is Pattern.VERY_NEGATIVE:  # All -512, so each row is a plain mean.
        q.zero_()
        q[..., 0] = 8
        k[..., 0] = -huge


def exact_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: torch.Tensor, case: Case
) -> torch.Tensor:
    """Attention in fp32, in bounded memory, for the queries at positions `rows` of each head."""
    heads, length, dim = k.shape
    result = torch.empty_like(q, dtype=torch.float32)
    row_step = min(q.shape[1], max(1, _CHUNK_ELEMENTS // length))
    head_step = max(1, _CHUNK_ELEMENTS // (length * max(row_step, dim)))
    columns = torch.arange(length, device=k.device)
    for head in range(0, heads, head_step):
        keys, values = (tensor[head : head + head_step].float() for tensor in (k, v))
        for row in range(0, q.shape[1], row_step):
            part = slice(head, head + head_step), slice(row, row + row_step)
            logits = (q[part].float() * case.sm_scale) @ keys.mT
            if case.causal:
                logits.masked_fill_(columns > rows[part][..., None], -torch.inf)
            result[part] = logits.softmax(-1) @ values
    return result


def compare(output: torch.Tensor, expected: torch.Tensor) -> None:
    """Raises EntryError unless every element is close, and so is every row as a whole.

    A long row averages many values and comes out smaller than the absolute tolerance, so the first
    test alone would pass almost anything there.
    """
    if not output.isfinite().all():
        raise EntryError("the output holds NaN or infinity")
    error = output.float() - expected
    if not torch.allclose(output.float(), expected, atol=_TOLERANCE, rtol=_TOLERANCE):
        worst = error.abs().max().item()
        raise EntryError(f"wrong output: largest error {worst:.3g}, with atol = rtol = 0.01")
    # Below the smallest normal number, the output's type cannot hold a relative error.
    size = expected.norm(dim=-1).clamp_min(torch.finfo(output.dtype).tiny)
    worst, limit = (error.norm(dim=-1) / size).max().item(), _ROW_TOLERANCES[output.dtype]
    if not worst <= limit:
        raise EntryError(f"wrong output: a row's relative error is {worst:.3g}, above {limit:g}")
