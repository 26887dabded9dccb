"""`tilewright paged`: verifies and times one random paged attention problem.

The flags are those of Composable Kernel's unified attention example. See docs/bench.md.
"""

import argparse
import math
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.testing import Problem

_LONGEST = 1 << 29
_MOST_REQUESTS = 65_536

Parser = tuple[Callable[[str], Any], Callable[[Any], bool], str]


def _whole(lowest: int, highest: int) -> Parser:
    return (
        int,
        lambda value: lowest <= value <= highest,
        f"a whole number from {lowest} to {highest}",
    )


def _lengths(text: str) -> list[int]:
    return [int(word) for word in text.replace(",", " ").split()]


_SWITCH: Parser = (int, lambda value: value in (0, 1), "0 or 1")
_PRECISION: Parser = (str, lambda value: value in ("fp16", "bf16", "fp8"), "fp16, bf16 or fp8")
_KV_HEADS: Parser = (int, lambda value: value == -1 or value > 0, "above 0, or -1")
_NUMBER: Parser = (float, lambda value: abs(value) <= 1e30, "a number of size at most 1e30")
_SCALE: Parser = (float, lambda value: 1e-9 <= abs(value) <= 1e9, "a number of size 1e-9 to 1e9")
_LENGTHS: Parser = (
    _lengths,
    lambda values: all(-1 <= value <= _LONGEST for value in values),
    f"a list of whole numbers from -1 to {_LONGEST}",
)

_FLAGS: list[tuple[str, Parser, str, str]] = [
    ("prec", _PRECISION, "fp16", "fp16, bf16, or fp8 (an e4m3 cache under bf16 queries)"),
    ("b", _whole(1, _MOST_REQUESTS), "3", "requests"),
    ("h", _whole(1, 65_536), "8", "query heads; with no value, this help"),
    ("h_k", _KV_HEADS, "-1", "KV heads; -1 means as many as -h"),
    ("d", _whole(1, 512), "128", "head dim"),
    (
        "nb",
        _whole(1, _LONGEST),
        "1024",
        "pages in the pool; if too few, they are drawn with repeats",
    ),
    ("bs", _whole(1, _LONGEST), "128", "page size"),
    ("query_lens", _LENGTHS, "1, 5, 129", "queries in each request; the last value repeats"),
    ("kv_lens", _LENGTHS, "1328, 18, 463", "keys in each request; the last value repeats"),
    ("s", _whole(0, _LONGEST), "1024", "the query length where -query_lens is empty or -1"),
    ("s_k", _whole(0, _LONGEST), "1024", "the key length where -kv_lens is empty or -1"),
    ("scale_s", _NUMBER, "0", "softmax scale; 0 means d^-0.5"),
    ("scale", _SCALE, "1", "scale of q"),
    ("scale_k", _SCALE, "1", "scale of k"),
    ("scale_v", _SCALE, "1", "scale of v"),
    ("scale_out", _SCALE, "1", "scale of the output"),
    ("iperm", _SWITCH, "0", "1 stores the inputs head-major"),
    ("operm", _SWITCH, "0", "1 stores the output head-major"),
    ("causal", _SWITCH, "1", "0 removes the causal mask"),
    ("v", _SWITCH, "1", "0 skips the verification"),
    ("seed", _whole(0, 2**63 - 1), "11939", "0 draws one at random"),
    ("warmup", _whole(0, 10**6), "5", "untimed calls"),
    ("repeat", _whole(1, 10**6), "30", "timed calls"),
]


def _reader(name: str, parser: Parser) -> Callable[[str], Any]:
    convert, is_valid, needed = parser

    def read(text: str) -> Any:
        if len(name) == 1 and "=" in text:  # argparse takes -bogus=1 for -b with the value ogus=1.
            raise argparse.ArgumentError(None, f"unknown flag -{name}{text.partition('=')[0]}")
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {needed}, not {text!r}")

    return read


class _HeadsOrHelp(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, heads: Any, _: Any = None
    ) -> None:
        if heads is None:
            parser.print_help()
            parser.exit()
        args.h = heads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("flags, written -name=value", conflict_handler="resolve")
    for name, value_parser, default, meaning in _FLAGS:
        flags.add_argument(
            f"-{name}",
            type=_reader(name, value_parser),
            default=default,
            metavar="X",
            action=_HeadsOrHelp if name == "h" else "store",
            nargs="?" if name == "h" else None,
            help=f"{meaning} (default: {default})",
        )
    parser.usage = "%(prog)s [-h] [-name=value ...]"


def _fit(name: str, values: list[int], count: int, fallback: int) -> list[int]:
    """One length for each request."""
    if len(values) > count:
        print(f"note: -b={count} uses only the first {count} of -{name}", file=sys.stderr)
    values = values or [-1]
    return [fallback if value == -1 else value for value in (values + values[-1:] * count)[:count]]


def _brief(lengths: list[int]) -> str:
    return ", ".join(map(str, lengths[:12])) + (", ..." if len(lengths) > 12 else "")


def _with_repeated_pages(problem: "Problem", kv_lens: list[int], seed: int) -> "Problem":
    """Gives the requests these lengths, over pages drawn independently from a full pool."""
    import torch

    pages, page_size = problem.k.shape[:2]
    shape = (len(kv_lens), math.ceil(max(kv_lens) / page_size))
    table = torch.randint(pages, shape, generator=torch.Generator().manual_seed(seed))
    starts = problem.indices[0]
    return replace(problem, indices=(starts, starts.new_tensor(kv_lens), table.to(starts)))


def run(args: argparse.Namespace) -> int:
    q_lens = _fit("query_lens", args.query_lens, args.b, args.s)
    kv_lens = _fit("kv_lens", args.kv_lens, args.b, args.s_k)
    kv_heads = args.h if args.h_k == -1 else args.h_k
    if args.h % kv_heads:
        raise ValueError(f"-h={args.h} must be a multiple of -h_k={kv_heads}")
    if not any(q_lens):
        raise ValueError("-query_lens (or -s) leaves no query to attend with")
    pages = sum(math.ceil(length / args.bs) for length in kv_lens)
    repeats = pages > args.nb

    import torch

    from tilewright._measuring.device import default_device, device_name, free_bytes
    from tilewright._measuring.timing import make_timer
    from tilewright.bench.paged import PagedShape
    from tilewright.bench.report import figure
    from tilewright.testing import Expectation, Spec, paged_problem
    from tilewright.testing.memory import poisoned

    device, seed = default_device(), args.seed or 1 + secrets.randbelow(2**31)
    dtype = torch.float16 if args.prec == "fp16" else torch.bfloat16
    cache_dtype = torch.float8_e4m3fn if args.prec == "fp8" else dtype
    shape = PagedShape(
        name="",
        heads=args.h,
        kv_heads=kv_heads,
        dim=args.d,
        dtype=dtype,
        cache_dtype=cache_dtype,
        causal=bool(args.causal),
        page=args.bs,
        requests=tuple((1, q, kv) for q, kv in zip(q_lens, kv_lens, strict=True) if q),
    )
    pool_bytes = 2 * args.nb * args.bs * kv_heads * args.d * cache_dtype.itemsize
    # The verification holds several fp64 copies of the output.
    output_bytes = sum(q_lens) * args.h * args.d * (64 if args.v else 0)
    if (needed := pool_bytes + shape.footprint() + output_bytes) > (free := free_bytes(device)):
        flags = "-nb and -bs" if pool_bytes > needed / 3 else "-b, -query_lens and -kv_lens"
        raise ValueError(f"{flags} need {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} are free")

    layouts = ("contiguous", "transposed")
    spec = Spec(
        heads=args.h,
        kv_heads=kv_heads,
        dim=args.d,
        dtype=dtype,
        device=device,
        layouts=(layouts[args.iperm],) * 3,
        deviation=3,
        seed=seed,
    )
    softmax_scale = args.scale_s or args.d**-0.5
    problem = paged_problem(
        q_lens,
        [args.nb * args.bs] + [0] * (args.b - 1) if repeats else kv_lens,  # To fill the pool.
        spec,
        page_size=args.bs,
        pages=args.nb,
        cache_dtype=cache_dtype,
        causal=bool(args.causal),
        scale=softmax_scale,
        q_scale=args.scale,
        k_scale=args.scale_k,
        v_scale=args.scale_v,
        out_scale=args.scale_out,
    )
    if repeats:
        problem = _with_repeated_pages(problem, kv_lens, seed)
    out = poisoned(problem.out_shape, dtype, device, layouts[args.operm])
    orders = ("token-major", "head-major")
    print(
        f"device    {device_name(device)}",
        f"operator  {problem.operators(out=out)[0]}",
        f"problem   prec={args.prec} b={args.b} h={args.h} h_k={kv_heads} d={args.d}"
        f" causal={args.causal} seed={seed}",
        f"lengths   query_lens=[{_brief(q_lens)}] kv_lens=[{_brief(kv_lens)}]",
        f"memory    nb={args.nb} bs={args.bs} ({pages} pages in use{', with repeats' * repeats}),"
        f" {orders[args.iperm]} inputs, {orders[args.operm]} output",
        f"scales    scale_s={softmax_scale:g} scale={args.scale:g} scale_k={args.scale_k:g}"
        f" scale_v={args.scale_v:g} scale_out={args.scale_out:g}",
        sep="\n",
    )

    fault = Expectation(problem).fault(problem.run(out=out)) if args.v else None
    timer = make_timer([lambda: problem.run(out=out)], device)
    if args.warmup:
        timer(args.warmup)
    time = timer(args.repeat)
    print(
        f"time      {figure(time)} us, {figure(shape.flops() / time / 1e6)} TFLOP/s,"
        f" {figure(shape.traffic() / time / 1e3)} GB/s"
        f" (mean of {args.repeat} calls, after {args.warmup})"
    )
    print("result   ", f"WRONG: {fault}" if fault else "verified" if args.v else "not verified")
    return 1 if fault else 0
