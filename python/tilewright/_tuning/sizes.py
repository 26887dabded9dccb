"""What can be tuned. The fields are those of the shapes in include/tilewright/tuning.h."""

from dataclasses import dataclass

from tilewright._type_names import FLOAT8, PACKED, WIDE_FLOATS, item_bytes, short_name

_MIXES = (
    "a and b both fp16, both bf16 or both fp32, or each fp8 or bf8, with c in fp16, bf16, fp32,"
    " fp8 or bf8; or a and b both int8, with c in int32 or any of those; or a in fp16 or bf16, and"
    " b in fp8, bf8 or int8; or a in fp16, bf16 or fp32, and b in int4, mxfp4 or nvfp4"
)
INT4_GROUPS = (128, 64, 32, -1)  # The last is all of K.
SCALE_BLOCKS = (128, 32)


def group_sizes_for(b: str, block_scales: bool) -> tuple[int, ...]:
    """The choices of `group_size`, with the usual one first."""
    return INT4_GROUPS if b == "int4" else SCALE_BLOCKS if block_scales else ()


def usual_output(a: str) -> str:
    """What `gemm` returns for such operands."""
    return "bfloat16" if a in FLOAT8 else "int32" if a == "int8" else a


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """A GEMM. With groups, `m` counts the rows of them all."""

    m: int
    n: int
    k: int
    groups: int = 0
    a_column_major: bool = False
    b_column_major: bool = False
    a: str = "float16"
    b: str = "float16"
    out: str = "float16"
    block_scales: bool = False
    group_size: int = 0  # Of int4's groups, or the side of a scale block. 0 is the usual one.

    def __post_init__(self) -> None:
        alike = self.a == self.b != "int32" or (self.a in FLOAT8 and self.b in FLOAT8)
        if self.b in PACKED:
            widens = self.a in WIDE_FLOATS
        else:
            widens = (item_bytes(self.a), item_bytes(self.b)) == (2, 1)
        wrong_out = self.out in ("int8", "int32") and (self.a, self.out) != ("int8", "int32")
        if not (alike or widens) or wrong_out:
            given = ", ".join(map(short_name, (self.a, self.b, self.out)))
            raise ValueError(
                f"dtype_a, dtype_b and dtype_c are {given}, but the supported mixes are: {_MIXES}"
            )
        if self.block_scales and (self.b in PACKED or not (self.a in FLOAT8 or widens)):
            raise ValueError(
                "block_scales is for fp8 and bf8, and for int8 under 16-bit inputs,"
                f" not for {short_name(self.b)}"
            )
        if self.b in PACKED and not self.b_column_major:
            raise ValueError(f"{self.b} weights are column-major: give -col_b, or rowMajorB: N")
        choices = group_sizes_for(self.b, self.block_scales)
        if self.group_size and not choices:
            raise ValueError("group_size is only for int4, and for block_scales")
        if self.group_size not in (0, *choices):
            allowed = ", ".join(map(str, choices))
            raise ValueError(f"group_size is {self.group_size}, but must be one of {allowed}")
        if self.group_size in choices[:1]:  # Either way of saying it gives an equal size.
            object.__setattr__(self, "group_size", 0)

    @property
    def operation(self) -> str:
        return "grouped_gemm" if self.groups else "gemm"

    @property
    def layouts(self) -> str:
        """As tune_gemm writes them: T for row-major, and N for column-major."""
        return "TN"[self.a_column_major] + "TN"[self.b_column_major]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        weights = max(self.groups, 1) * self.n * self.k
        b = -(-weights // 2) if self.b in PACKED else weights * item_bytes(self.b)
        return b + self.m * (self.k * item_bytes(self.a) + self.n * item_bytes(self.out))

    def __str__(self) -> str:
        inputs = "*".join(dict.fromkeys(map(short_name, (self.a, self.b))))
        types = inputs if self.a == self.b == self.out else f"{inputs}->{short_name(self.out)}"
        extras = f" in {self.groups} groups" * bool(self.groups) + " by block" * self.block_scales
        extras += f" g{self.group_size}" * bool(self.group_size)
        return f"{self.m}x{self.n}x{self.k} {self.layouts} {types}{extras}"


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Requests of equal length, with a paged cache if there is a `page_size`."""

    batch: int = 1
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    value_dim: int
    page_size: int = 0
    window: int = -1
    causal: bool = False
    dtype: str = "float16"

    def __post_init__(self) -> None:
        if self.dtype not in WIDE_FLOATS:
            raise ValueError(
                f"dtype is {short_name(self.dtype)}, but attention is tuned in fp16, bf16 or fp32"
            )
        if self.heads % self.kv_heads:
            raise ValueError(
                f"heads is {self.heads}, but must be a multiple of kv_heads, {self.kv_heads}"
            )

    @property
    def operation(self) -> str:
        return "paged_attention" if self.page_size else "attention"

    @property
    def flops(self) -> int:
        """Two products for each key that a query sees."""

        def pairs_before(last: int) -> int:
            """Keys seen, if the last query sees this many and each earlier one sees one fewer."""
            first = max(last - self.q_len, 0)
            return (last * (last + 1) - first * (first + 1)) // 2 if last > 0 else 0

        pairs = pairs_before(self.kv_len) if self.causal else self.q_len * self.kv_len
        if self.window >= 0:
            pairs -= pairs_before(self.kv_len - 1 - self.window)
        return 2 * pairs * self.batch * self.heads * (self.dim + self.value_dim)

    @property
    def bytes(self) -> int:
        slots = self.kv_len + -self.kv_len % max(self.page_size, 1)
        rows = self.batch * (self.q_len * self.heads + slots * self.kv_heads)
        return rows * (self.dim + self.value_dim) * item_bytes(self.dtype)

    def __str__(self) -> str:
        dims = "/".join(map(str, dict.fromkeys((self.dim, self.value_dim))))
        return (
            f"attention {self.batch}x{self.q_len}x{self.kv_len} h{self.heads}/{self.kv_heads}"
            f" d{dims} {short_name(self.dtype)}"
            + " causal" * self.causal
            + f" window {self.window}" * (self.window >= 0)
            + f" page {self.page_size}" * bool(self.page_size)
        )


Size = Gemm | Attention
