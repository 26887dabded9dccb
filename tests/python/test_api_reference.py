"""The examples in the reference pages run, and their signatures are the real ones."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import tilewright as tw

DOCS = Path(__file__).parents[2] / "docs"
OPTIONS = (
    "scale=None, window=None, softcap=None, sinks=None, alibi_slopes=None, "
    "batch_invariant=False, out=None, return_lse=False, backend=None"
)


def blocks(language, page=DOCS / "api.md"):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["api.md", "operators.md", "bench.md"])
def test_the_examples_run(page):
    torch.manual_seed(0)
    examples = blocks("python", DOCS / page)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


@pytest.mark.parametrize(
    "call",
    [
        *(tw.attention, tw.varlen_attention, tw.paged_attention, tw.write_kv_cache),
        *(tw.merge_attention, tw.gemm, tw.grouped_gemm, tw.moe, tw.quantize),
    ],
)
def test_the_signatures_are_the_real_ones(call):
    parameters = inspect.signature(call).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    documented = " ".join(blocks("text")).replace("OPTIONS", OPTIONS)
    assert f"{call.__name__}{bare}" in " ".join(documented.split())
