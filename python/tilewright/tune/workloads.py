"""A size as tensors on a device: its operands, the check of a result, and the peer to time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tilewright import PackedWeights, pack_weights
from tilewright._measuring.groups import group_sizes
from tilewright._tuning.sizes import Attention, Gemm, Size
from tilewright._type_names import FLOAT8, PACKED
from tilewright.testing import Expectation, Problem, Product, Sample, Scheme, random_checkpoint
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.memory import bits
from tilewright.testing.problem import is_fp8
from tilewright.testing.product_accuracy import widening_error
from tilewright.testing.product_oracle import has_small_blocks, multiply
from tilewright.testing.products import SCALE_BLOCK, SMALL_SCALE_BLOCK

Call = Product | Problem
Check = Callable[[Tensor], str | None]  # Says what is wrong with an output.

PIECE = 1 << 26  # The most elements in a temporary tensor.
_INT8_UNIT = 2  # Small, so that long sums still fit an fp16 output.

# Errors in a sum, relative to its standard deviation. testing/product_accuracy.py explains them.
_FP32_SUM_ERROR = 2.0**-16
_FP8_CORE_ERROR = 2.0**-9
_ERROR_A_TERM = 2.0**-27
_DEVIATIONS = 5  # The largest sums, and so their errors, lie about this far out.
_PACKED_DEVIATION = 2  # Of a sum, at most: `random_checkpoint` makes weights smaller as K grows.


class _Source:
    """Draws one size's tensors, the same ones every time."""

    def __init__(self, init_type: str, device: torch.device) -> None:
        self._init_type = init_type
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def tensor(self, dtype: str, *shape: int) -> Tensor:
        result = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        for number, piece in enumerate(result.view(-1).split(PIECE)):
            values = self._values(number * PIECE, len(piece))
            piece.copy_(values.mul_(_INT8_UNIT).round_() if dtype == "int8" else values)
        return result

    def _values(self, start: int, count: int) -> Tensor:
        if self._init_type == "trig_float":
            indices = torch.arange(start, start + count, dtype=torch.float64, device=self.device)
            return indices.sin_().float()
        values = torch.empty(count, device=self.device)
        if self._init_type == "hpl":
            return values.uniform_(-0.5, 0.5, generator=self.generator)
        if self._init_type == "zeros":
            return values.zero_()
        return values.normal_(generator=self.generator)

    def matrices(self, dtype: str, shape: Sequence[int], column_major: bool) -> Tensor:
        if column_major:
            return self.tensor(dtype, *shape[:-2], shape[-1], shape[-2]).mT
        return self.tensor(dtype, *shape)

    def scales(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(0.5, 1, generator=self.generator)

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _packed(size: Gemm, source: _Source) -> PackedWeights:
    """With random codes, whatever the `init_type`. int4's scales have a's type."""
    scheme = Scheme(size.b, size.group_size or None, scale_dtype=getattr(torch, size.a))
    if size.k % (step := scheme.group_size(2)):  # Even a group of all K holds pairs of codes.
        raise ValueError(f"K is {size.k}, but these {size.b} weights need a multiple of {step}")
    shape = (*(size.groups,) * bool(size.groups), size.n, size.k)
    return pack_weights(**vars(random_checkpoint(shape, scheme, source.generator)))


def _product(size: Gemm, source: _Source, bias: bool) -> Product:
    groups = (size.groups,) if size.groups else ()
    a = source.matrices(size.a, (size.m, size.k), size.a_column_major)
    shape = (*groups, size.k, size.n)
    b = (
        _packed(size, source)
        if size.b in PACKED
        else source.matrices(size.b, shape, size.b_column_major)
    )
    options: dict[str, object] = {"out_dtype": getattr(torch, size.out)}
    if size.block_scales:
        deep, wide = (-(-extent // (size.group_size or SCALE_BLOCK)) for extent in (size.k, size.n))
        if size.a in FLOAT8:
            options["a_scale"] = source.scales(size.m, deep)
        options["b_scale"] = source.scales(*groups, deep, wide)
    if bias:  # A grouped GEMM has only one form of bias: a row for each group.
        dtype = "float32" if size.out.startswith("float8") else size.out
        options["bias"] = source.tensor(dtype, *((*groups, size.n) if groups else (size.m, 1)))
    ends = source.indices([*accumulate(group_sizes(size.groups, size.m))]) if groups else None
    return Product(a, b, ends, options)


def _attention(size: Attention, source: _Source) -> Problem:
    draw = partial(source.tensor, size.dtype)
    options = {"causal": size.causal, "window": (size.window, -1)}
    widths = (size.dim, size.value_dim)
    if not size.page_size:
        k, v = (draw(size.batch, size.kv_heads, size.kv_len, width) for width in widths)
        return Problem(draw(size.batch, size.heads, size.q_len, size.dim), k, v, (), options)
    rows, pages = size.batch * size.q_len, size.batch * -(-size.kv_len // size.page_size)
    k, v = (draw(pages, size.page_size, size.kv_heads, width) for width in widths)
    table = torch.randperm(pages, generator=source.generator, device=source.device)
    indices = (
        source.indices(range(0, rows + 1, size.q_len)),
        source.indices([size.kv_len] * size.batch),
        table.int().view(size.batch, -1),
    )
    return Problem(draw(rows, size.heads, size.dim), k, v, indices, options)


def make_call(size: Size, init_type: str, bias: bool, device: torch.device) -> Call:
    source = _Source(init_type, device)
    return _product(size, source, bias) if isinstance(size, Gemm) else _attention(size, source)


def copy_of(call: Call) -> Call:
    """The same values, with the operands at other addresses."""
    if isinstance(call, Product):
        a, b, *_ = call.arguments
        return replace(
            call, a=a.clone(), b=b.clone() if isinstance(b, Tensor) else b.map(Tensor.clone)
        )
    return replace(call, q=call.q.clone(), k=call.k.clone(), v=call.v.clone())


def new_output(call: Call) -> Tensor:
    """Filled with NaN, or with a number that no result comes near."""
    dtype = call.out_dtype if isinstance(call, Product) else call.compute_dtype
    out = torch.empty(call.out_shape, dtype=dtype, device=call.arguments[0].device)
    out.view(torch.uint8).fill_(0x7F)
    return out


def make_check(call: Call) -> Check:
    """The call's operands must be `randn`: on zeros, a kernel that does nothing is right."""
    if isinstance(call, Product):
        return _ProductCheck(call)
    expectation = Expectation(call, Sample.spread(call))
    # No weighted mean of normal values comes near this, and what is unwritten or NaN fails it.
    largest = 100
    return lambda out: (
        expectation.fault(out)
        or (None if out.abs().max() < largest else "some values are unwritten or not finite")
    )


class _ProductCheck:
    """Holds every value of an output to fp64, a piece at a time.

    The bound comes from the distribution of the operands, and not from the sums at hand as in
    `ProductExpectation`: a user's size may have so few sums that all are small by chance.
    """

    def __init__(self, product: Product) -> None:
        a, dtype = product.a, product.out_dtype
        self._exact = torch.empty(product.out_shape, device=a.device)
        for columns in self._pieces(max(a.shape)):
            self._exact[:, columns] = multiply(_columns_of(product, columns), None, torch.float64)

        self._relative = self._absolute = 0.0
        if dtype.is_floating_point:
            stored, depth = torch.finfo(dtype), a.shape[1]
            self._exact.clamp_(stored.min, stored.max)
            error = _FP32_SUM_ERROR + _ERROR_A_TERM * depth
            error += _FP8_CORE_ERROR * (is_fp8(a.dtype) and a.is_cuda)
            error += widening_error(product)
            deviation = math.sqrt(depth) if isinstance(product.b, Tensor) else _PACKED_DEVIATION
            self._relative = stored.eps
            self._absolute = _DEVIATIONS * deviation * error + stored.eps * stored.tiny

    def _pieces(self, height: int) -> Iterator[slice]:
        step = max(PIECE // height // SCALE_BLOCK, 1) * SCALE_BLOCK
        return (slice(start, start + step) for start in range(0, self._exact.shape[1], step))

    def __call__(self, out: Tensor) -> str | None:
        right = torch.empty_like(out, dtype=torch.bool)
        for piece in self._pieces(len(out)):
            exact = self._exact[:, piece]
            bound = exact.abs().mul_(self._relative).add_(self._absolute)
            right[:, piece] = (out[:, piece].float() - exact).abs_() <= bound  # NaN fails.
        if right.all():
            return None
        wrong = ~right
        rows, columns = wrong.any(dim=1).nonzero(), wrong.any(dim=0).nonzero()
        row = int(rows[0])
        at = (row, int(wrong[row].nonzero()[0]))
        return (
            f"{int(wrong.count_nonzero())} of {wrong.numel()} values are wrong, in rows"
            f" {as_ranges(rows)} and columns {as_ranges(columns)}; the first is"
            f" {float(out[at].float()):.6g}, not {float(self._exact[at]):.6g}"
        )


def _columns_of(product: Product, columns: slice) -> Product:
    options = dict(product.options)
    if "b_scale" in options:
        side = SMALL_SCALE_BLOCK if has_small_blocks(product) else SCALE_BLOCK
        blocks = slice(columns.start // side, columns.stop // side)
        options["b_scale"] = options["b_scale"][..., blocks]
    if "bias" in options and product.offsets is not None:
        options["bias"] = options["bias"][:, columns]
    if isinstance(b := product.b, Tensor):
        return replace(product, b=bits(b)[..., columns].view(b.dtype), options=options)
    parts = {name: tensor[..., columns] for name, tensor in b.tensors().items()}
    parts["codes"] = b.codes[..., columns, :]
    return replace(product, b=PackedWeights(b.format, b.k, **parts), options=options)


def peer_of(call: Call, out: Tensor) -> Callable[[], object] | None:
    """The same dense GEMM through torch, which on a GPU calls cuBLAS. It may yet refuse."""
    if not isinstance(call, Product) or call.offsets is not None or "b_scale" in call.options:
        return None
    (a, b), bias = call.arguments, call.options.get("bias")
    if not isinstance(b, Tensor):
        return None
    if a.is_cpu and a.dtype != torch.float32:  # Most CPUs get a very slow loop for these.
        return None
    if bias is not None:
        return partial(torch.addmm, bias, a, b, out=out)
    if is_fp8(a.dtype):
        one = torch.ones((), device=a.device)
        return partial(torch._scaled_mm, a, b, one, one, out_dtype=out.dtype, out=out)
    return partial(torch._int_mm if a.dtype == torch.int8 else torch.mm, a, b, out=out)
