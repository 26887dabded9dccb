"""`route` picks the experts that fp64 picks, with ties, NaN and extreme logits too."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal
from harness import record, verify_with_reference

import tilewright as tw
from tilewright.stress.dice import Dice
from tilewright.stress.route_cases import route
from tilewright.testing.route import RouteExpectation
from tilewright.testing.trials import route_trial

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])


def test_known_values(device):
    logits = torch.tensor([[1.0, 4, 1, 2]], device=device).log()
    ids, weights = tw.route(logits, 3, renormalize=False, scale=8)
    assert ids.tolist() == [[1, 3, 0]]
    torch.testing.assert_close(weights, logits.new_tensor([[4, 2, 1]]))

    ids, weights = tw.route(logits, 2, scoring="sigmoid", bias=logits.new_tensor([0, 0, 1, 0]))
    assert ids.tolist() == [[2, 1]]
    torch.testing.assert_close(weights, logits.new_tensor([[0.5, 0.8]]) / 1.3)


def test_a_bias_rates_a_group_by_its_two_best(device):
    logits = torch.tensor([[3.0, -3, 1, 2]], device=device)
    options = {"scoring": "sigmoid", "groups": 2, "top_groups": 1}
    assert tw.route(logits, 2, **options)[0].tolist() == [[0, 1]]
    assert tw.route(logits, 2, bias=logits.new_zeros(4), **options)[0].tolist() == [[3, 2]]


def test_the_check_sees_a_wrong_tie_a_repeat_and_a_wrong_weight():
    logits = torch.tensor([[0.0, 1, 1, 1]])
    for bias in (None, torch.zeros(4)):
        fault = RouteExpectation(logits, 2, bias=bias).fault
        halves = torch.full((1, 2), 0.5)
        assert fault(torch.IntTensor([[1, 2]]), halves) is None
        assert "weights" in fault(torch.IntTensor([[1, 2]]), halves * 1.001)
        for ids in ([1, 3], [2, 1], [1, 1], [1, 0]):
            assert "ids" in fault(torch.IntTensor([ids]), halves)


@each_scoring
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (8, 2), (33, 33), (128, 8), (384, 8), (512, 22), (2048, 2048)]
)
def test_sizes(device, experts, top_k, biased, scoring):
    logits = normal((13, experts), device, BF16, 0)
    bias = normal((experts,), device, FP32, 1) / 8 if biased else None
    verify_with_reference(
        route_trial(logits, top_k, scoring=scoring, bias=bias, renormalize=biased)
    )


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
@pytest.mark.parametrize(("experts", "groups", "kept"), [(256, 8, 4), (160, 8, 3), (70, 70, 40)])
def test_groups_full_of_ties(device, experts, groups, kept, dtype, biased):
    logits = normal((30, experts), device, dtype, 0).round()
    options = {"groups": groups, "top_groups": kept, "scale": 2.5}
    bias = logits.new_full((experts,), -2) if biased else None
    verify_with_reference(route_trial(logits, 6, scoring="sigmoid", bias=bias, **options))


@pytest.mark.parametrize("seed", range(30))
def test_random_cases(device, seed):
    verify_with_reference(route(Dice(f"route {seed}", device)))


@each_scoring
@pytest.mark.parametrize("shift", [-300, 25])
def test_scores_that_underflow_or_saturate_keep_their_order_and_ratios(device, shift, scoring):
    verify_with_reference(route_trial(normal((9, 64), device, FP32, 0) + shift, 4, scoring=scoring))


def test_masked_experts_come_last_and_only_from_the_best_groups(device):
    logits = torch.full((1, 8), -math.inf, device=device)
    logits[0, 6] = 1
    ids, weights = tw.route(logits, 3, groups=2, top_groups=1)
    assert (ids.tolist(), weights.tolist()) == ([[6, 4, 5]], [[1, 0, 0]])


@each_scoring
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_a_nan_logit_shows_in_its_token_alone(device, biased, renormalize, scoring):
    logits = normal((4, 64), device, FP32, 0)
    logits[1, 37], logits[2] = math.nan, math.nan
    options = {"scoring": scoring, "renormalize": renormalize, "groups": 4, "top_groups": 2}
    options["bias"] = normal((64,), device, FP32, 1) / 8 if biased else None
    verify_with_reference(route_trial(logits, 4, **options))
    weights = tw.route(logits, 4, **options)[1]
    assert weights.isnan().any(dim=1).tolist() == [False, True, True, False]


def test_no_tokens(device):
    ids, weights = tw.route(torch.ones(0, 8, device=device), 2)
    assert ids.shape == weights.shape == (0, 2)


def test_in_a_graph_and_under_torch_compile(device):
    logits = torch.zeros(5, 16, device=device)
    replay = record(lambda: tw.route(logits, 4), device)
    logits.copy_(normal((5, 16), device, FP32, 0))
    compiled = torch.compile(tw.route, backend="aot_eager", fullgraph=True, dynamic=True)
    for results in (replay(), compiled(logits, 4)):
        assert RouteExpectation(logits, 4).fault(*results) is None


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("logits", {"logits": torch.ones(8)}),
        ("logits", {"logits": torch.ones(2, 8).to(E4M3)}),
        ("logits", {"logits": torch.ones(2, 2049)}),
        ("top_k", {"top_k": 0}),
        ("top_k", {"top_k": -1}),
        ("top_k", {"top_k": 2**60}),
        ("top_k", {"top_k": 3, "groups": 4, "top_groups": 1}),
        ("scoring", {"scoring": "tanh"}),
        ("scoring", {"scoring": None}),
        ("bias", {"bias": torch.ones(7)}),
        ("groups", {"groups": 3, "top_groups": 1}),
        ("groups", {"groups": 0, "top_groups": 1}),
        ("top_groups", {"groups": 2}),
        ("top_groups", {"groups": 2, "top_groups": 3}),
        ("scale", {"scale": math.inf}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    with pytest.raises(ValueError, match=name):
        tw.route(**{"logits": torch.ones(2, 8), "top_k": 2} | change)
