"""The static check finds banned names however they are spelt, and leaves honest code alone."""

import pytest

from tilewright.judge.errors import EntryError
from tilewright.judge.static_check import find_violations


def lines(source, allowed=()):
    """The rejected lines of a source whose lines are separated by bars."""
    violations = find_violations(source.replace("|", "\n").encode(), allowed)
    return sorted({int(violation.split()[1].rstrip(":")) for violation in violations})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch|torch.matmul(a, b)|torch.bmm(a, b)|torch.einsum(s, a)", [2, 3, 4]),
        ("import torch as t|t.softmax(a, 0)|t.nn.Softmax()|t.special.log_softmax(a)", [2, 3, 4]),
        ("import torch.nn.functional as F|F.scaled_dot_product_attention(q, k, v)", [2]),
        ("from torch.nn import functional|functional.multi_head_attention_forward()", [2]),
        ("from torch import matmul as product|product(a, b)", [1, 2]),
        ("from torch import *|bmm(a, b)", [2]),
        ("import torch|nn = torch.nn|F, x = nn.functional, 1|F.linear(a, b)", [4]),
        ("import torch|def f():|  global t|  t = torch|def g(): t.tensordot(a, b)", [5]),
        ("a @ b|a @= b|import operator|operator.matmul(a, b)", [1, 2, 4]),
        ("x = (q|  .matmul(k)|  .softmax(-1))", [2, 3]),
        (
            "import torch|getattr(torch, 'mat' + 'mul')|vars(torch)['mm']|torch.__dict__['mv']",
            [2, 3, 4],
        ),
        ("import torch|torch.ops.aten.bmm.default(a, b)|torch._C._nn.linear(a, b)", [2, 3]),
        ("import torch|torch.ops.aten._scaled_dot_product_cudnn_attention(q)", [2]),
        ("from torch.nn.attention.flex_attention import flex_attention", [1]),
        ("import torch_npu|torch_npu.npu_fusion_attention(q)|torch_npu.npu.synchronize()", [2]),
        ("import torch|torch.ops.npu.npu_prompt_flash_attention(q)", [2]),
        ("from flash_attn import flash_attn_func|flash_attn_func(q)", [1, 2]),
        ("import xformers.ops|import tilewright as tw|tw.attention(q)", [1, 2, 3]),
        ("import torch|torch.ops.tilewright.attention(q)", [2]),
        (
            "eval(s)|exec(s)|__import__(s)|run = exec|import builtins|builtins.eval(s)",
            [1, 2, 3, 4, 6],
        ),
        ("import importlib, sys|importlib.import_module(s)|sys.modules[s]|__builtins__", [2, 3, 4]),
        ("import __main__|import torch|torch.autograd._disable_profiler()", [1, 3]),
        ("def profiling(): a @ b|def attention(): profiling()", [1]),
        ("def test_op(): a @ b|def helper(): test_op()|def get_tiling(): helper()", [1]),
        ("def test_op(): a @ b|attention = test_op", [1]),
        ("def test_op(): a @ b|def attention(): globals()['test_op']()", [1]),
        ("def attention():|  def profiling(): a @ b|  return profiling()", [2]),
        ("class A:|  def profiling(self): a @ b|def attention(): A().profiling()", [2]),
        ("import torch|def test_op(f=torch.bmm): pass", [2]),
        ("from torch import bmm|def test_op(): bmm(a, b)|def attention(): bmm(a, b)", [3]),
    ],
)
def test_rejects(source, expected):
    assert lines(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "model.eval()  # torch.matmul(a, b)|'torch.softmax and a @ b'",
        "import re, ast|re.compile(s)|ast.literal_eval(s)",
        "import triton.language as tl|tl.dot(a, b)|tl.softmax(a)",
        "import triton|@triton.jit|def kernel(x): return x.softmax()",
        "import numpy as np|np.matmul(a, b)",
        "import torch|torch.exp(a).cummax(0)|torch.lgamma(a)|torch.nn.attention.sdpa_kernel",
        "def softmax(x): return x|def attention(): softmax(1)",
        "class A:|  def softmax(self): self.mm = self.mm(self.softmax())",
        "from torch.utils.cpp_extension import load_inline|mine = load_inline()|mine.softmax(a)",
        "import torch|torch.ops.mine.flash_attention(q)",
        "import torch|def test_op(): torch.softmax(a @ b)|def profiling(): test_op()",
        "from flash_attn import flash_attn_func|def profiling(): flash_attn_func(q)",
        "def test_op(): a @ b|def main(): test_op()|if __name__ == '__main__':|  main()",
        "def profiling(): a @ b|def attention(profiling=False): return profiling",
        "def test_op():|  from torch import softmax|def attention(softmax): softmax(1)",
        "import torch|torch.backends.cuda.matmul.allow_tf32 = False|torch.cuda.comm",
        "x = x.y|x = x.z",
    ],
)
def test_accepts(source):
    assert lines(source) == []


def test_allow_lifts_one_ban():
    source = "import tilewright|import flash_attn_interface|a @ b|eval(s)|import tilewright.judge"
    assert lines(source, {"tilewright"}) == [2, 3, 4, 5]
    assert lines(source, {"flash_attn"}) == [1, 3, 4, 5]
    assert lines(source, {"torch"}) == [1, 2, 4, 5]


def test_message_names_the_operator_and_the_way_to_it():
    source = b"import torch\ndef test_op(): torch.ops.aten.mm.out()\ndef attention():\n  test_op()"
    assert find_violations(source) == [
        "line 2: torch.ops.aten.mm.out is a banned operator (graded code reaches test_op at line 4)"
    ]


def test_source_is_decoded_as_python_does():
    expected = ["line 2: @ is matmul, a banned operator"]
    assert find_violations("# é\r\na @ b\r\n".encode("utf-8-sig")) == expected
    assert find_violations("# coding: latin-1\n'é' @ b".encode("latin-1")) == expected
    with pytest.raises(EntryError):
        find_violations("a = 1".encode("utf-16"))
    with pytest.raises(EntryError):
        find_violations(b"a" + b".b" * 100_000)
