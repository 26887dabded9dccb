"""Lists the kernels that plain calls choose from, and runs any one of them.

docs/operators.md is the guide::

    args = GemmArguments(A=a, B=b, out=out, accumulator_type=torch.float32)
    get_operators(args)[0].run(args)
"""

from tilewright._discovery import OperatorMetadata
from tilewright.operators._arguments import (
    Arguments,
    AttentionArguments,
    GemmArguments,
    GroupedGemmArguments,
    MoeArguments,
    PagedAttentionArguments,
    VarlenAttentionArguments,
)
from tilewright.operators._operator import (
    TARGETS,
    CompiledArtifact,
    Operator,
    explain,
    get_operators,
)

__all__ = [
    "TARGETS",
    "Arguments",
    "AttentionArguments",
    "CompiledArtifact",
    "GemmArguments",
    "GroupedGemmArguments",
    "MoeArguments",
    "Operator",
    "OperatorMetadata",
    "PagedAttentionArguments",
    "VarlenAttentionArguments",
    "explain",
    "get_operators",
]
