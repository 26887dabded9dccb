"""The Blackwell operators have never run: they are listed and can be named, and that is all."""

import pytest
import torch
from harness import LEDGER, verify_trial
from torch._subclasses import FakeTensorMode

import tilewright as tw
import tilewright.operators as ops
from tilewright._discovery import Inquiry
from tilewright._measuring.device import never_run_on
from tilewright._native import library
from tilewright.testing import Operands, Spec, dense_problem, gemm_problem, routed_layer
from tilewright.testing.trials import attention_trial, product_trial

pytestmark = pytest.mark.skipif(
    "100a" not in library.build_info()["cuda_architectures"],
    reason="needs a build with the Blackwell kernels, though no GPU",
)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def layer():
    return empty(512, 256), empty(8, 512, 256), empty(8, 256, 256)


def product(b, **options):
    a, out = empty(8192, 512), empty(8192, 128, dtype=torch.float32)
    kind = ops.GroupedGemmArguments if "offsets" in options else ops.GemmArguments
    return kind(a, b, out, torch.float32, **options)


ARGUMENTS = {
    "gemm": lambda: product(empty(128, 512).mT),
    "norm": lambda: product(empty(128, 512).mT, norm_weight=empty(512)),
    "grouped": lambda: product(empty(12, 512, 128), offsets=empty(12, dtype=torch.int32)),
    "moe": lambda: ops.MoeArguments(*layer(), empty(512, 2, dtype=torch.int32), empty(512, 2)),
    "d64": lambda: ops.AttentionArguments(*[empty(2, 8, 2048, 64)] * 3, causal=True),
    "d128": lambda: ops.AttentionArguments(*[empty(2, 8, 2048, 128)] * 3),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_they_come_last_for_their_target_alone_and_compile_from_fake_tensors(kind):
    with FakeTensorMode():
        args = ARGUMENTS[kind]()
    found = ops.get_operators(args, target_sm="100a")
    flags = [each.metadata.never_run for each in found]
    assert flags == [each.metadata.backend == "blackwell" for each in found] == sorted(flags)
    assert (flags[0], flags[-1]) == (False, True)
    assert found[-1].compile(args).operator_name in library.build_info()["never_run"]
    assert any("has never run" in line for line in ops.explain(args, "100a"))
    for target in ("90a", "100", "103a", "120a"):
        assert not ops.get_operators(args, lambda each: each.never_run, target)


def test_a_routed_layer_takes_them_only_by_name():
    with FakeTensorMode():
        x, *weights = layer()
        plain, named = (
            Inquiry(tw.routed_moe, x, empty(512, 8), *weights, top_k=2, backend=backend)
            for backend in (None, "blackwell")
        )
    listed = [(each.name, each.never_run) for each in plain.operators("100a")]
    assert listed == [("portable.steps", False), ("blackwell.steps", True)]
    assert [each.name for each in named.operators("100a")] == ["blackwell.steps"]


@pytest.mark.gpu
def test_the_harness_of_every_suite_runs_each_by_name_on_its_card():
    device = torch.device("cuda")
    if not (wanted := never_run_on(device)):
        pytest.skip("all of this card's operators have run")
    operands = Operands(device=device)
    verify_trial(product_trial(gemm_problem(300, 256, 256, operands)))
    verify_trial(product_trial(routed_layer(300, 4, 2, 256, 256, operands)))
    for dim in (64, 128):
        verify_trial(attention_trial(dense_problem(1, 300, 300, Spec(device=device, dim=dim))))
    assert {name for name, _ in LEDGER.outcomes} >= set(wanted)
