"""The examples in docs/api.md run, and its signatures are the real ones."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import tilewright as tw

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
OPTIONS = (
    "scale=None, window=None, softcap=None, sinks=None, alibi_slopes=None, "
    "batch_invariant=False, out=None, return_lse=False, backend=None"
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


def test_the_examples_run():
    torch.manual_seed(0)
    examples = blocks("python")
    assert examples
    exec(compile("\n".join(examples), PAGE, "exec"), {})


@pytest.mark.parametrize(
    "call",
    [tw.attention, tw.varlen_attention, tw.paged_attention, tw.write_kv_cache, tw.merge_attention],
)
def test_the_signatures_are_the_real_ones(call):
    parameters = inspect.signature(call).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    documented = " ".join(blocks("text")).replace("OPTIONS", OPTIONS)
    assert f"{call.__name__}{bare}" in " ".join(documented.split())
