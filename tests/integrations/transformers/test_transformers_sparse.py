"""DeepSeek V3.2 and V4 run on the sparse kernels, and give the logits of `eager`."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from tiny_models import VOCABULARY, build, pair, prompts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache

import tilewright as tw
from tilewright.integrations.transformers._deepseek._call import HAS_COUNTS

each_family = pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
# The calls in one forward pass. V4's layer with only a window is dense attention.
CALLS = {
    "deepseek_v32": Counter(sparse_attention=2, index_top_k=2),
    "deepseek_v4": Counter(sparse_attention=2, index_top_k=1),
}
PADDINGS = {
    "none": ("1" * 23,) * 2,
    "left": ("1" * 23, "0" * 7 + "1" * 16, "0" * 21 + "11"),
    "holes": ("1" * 19 + "0000", "11011100011111111011111"),
}


@pytest.fixture
def sparse_calls(monkeypatch):
    spies = {name: mock.Mock(wraps=getattr(tw, name)) for name in CALLS["deepseek_v4"]}
    for name, spy in spies.items():
        monkeypatch.setattr(tw, name, spy)
    return lambda: +Counter({name: spy.call_count for name, spy in spies.items()})


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


def in_pieces(model, ids, mask, ends, cache=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    pieces = [
        model(ids[:, begin:end], mask[:, :end], past_key_values=cache).logits
        for begin, end in zip((0, *ends), ends, strict=False)
    ]
    return torch.cat(pieces, dim=1)[mask.bool()]


@each_family
@pytest.mark.parametrize("queries", [1, 3, 40])
def test_a_prefill_with_no_cache(device, sparse_calls, family, queries):
    ids = torch.randint(VOCABULARY, (1, queries), device=device)
    assert_same(*(model(ids, use_cache=False).logits for model in pair(family, device)))
    assert sparse_calls() == CALLS[family]


@each_family
@pytest.mark.parametrize("padding", PADDINGS)
def test_prefill_in_pieces_and_decode(device, calls, sparse_calls, family, padding):
    inputs, ends = prompts(device, *PADDINGS[padding]).values(), (3, 12, 13, 14, 15, 16, 22, 23)
    assert_same(*(in_pieces(model, *inputs, ends) for model in pair(family, device)))
    assert sparse_calls()["index_top_k"] == len(ends) * CALLS[family]["index_top_k"]
    assert all(
        options.get("mask") is None or options["mask"].shape[2] == 1 for *_, options in calls
    )


def test_a_static_cache_and_a_compiled_step(device):
    ids, mask = prompts(device, *PADDINGS["left"]).values()
    ours = build("deepseek_v32", "tilewright", device, experts="tilewright")
    cache, operators = StaticCache(ours.config, 30), set()

    def backend(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return graph

    ours(ids[:, :-1], mask[:, :-1], past_key_values=cache)
    step = torch.compile(ours, fullgraph=True, backend=backend)
    with torch.no_grad():
        logits = step(ids[:, -1:], mask, past_key_values=cache).logits
    assert_same(logits, build("deepseek_v32", "eager", device)(ids, mask).logits[:, -1:])
    assert {"tilewright.sparse_attention.default", "tilewright.index_top_k.default"} <= operators


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.bytes = max([self.bytes, *sizes])
        return result


@each_family
def test_memory_grows_no_faster_than_the_prompt(family):
    def largest(model, length):
        inputs = prompts("cpu", "1" * length, "000" + "1" * (length - 3))
        with LargestTensor() as mode:
            model(**inputs)
        return mode.bytes

    ours, eager = pair(family, torch.device("cpu"))
    assert largest(ours, 2048) < 8.2 * largest(ours, 256)
    assert largest(eager, 256) > 3.9 * largest(eager, 128)


@each_family
@pytest.mark.filterwarnings("ignore:output_attentions")
def test_a_call_that_asks_for_more_goes_to_the_models_code(device, sparse_calls, family):
    """It then continues from the cache that our code has filled."""
    ids = torch.randint(VOCABULARY, (2, 14), device=device)
    logits = []
    for model in pair(family, device):
        cache = DynamicCache(config=model.config)
        model(ids[:, :12], past_key_values=cache)
        before = sparse_calls()
        logits.append(model(ids[:, 12:13], past_key_values=cache, output_attentions=True).logits)
        assert sparse_calls() == before
        logits.append(model(ids[:, 13:], past_key_values=cache).logits)
    assert_same(logits[:2], logits[2:])


@each_family
@pytest.mark.skipif(HAS_COUNTS, reason="this release's DeepSeek takes no mask of four dimensions")
def test_a_callers_biases_apply_in_decoding(device, family):
    ids, biases = torch.randint(VOCABULARY, (2, 5), device=device), torch.randn(2, 1, 1, 5)
    logits = [
        model(
            ids[:, 4:], biases.to(device), past_key_values=model(ids[:, :4]).past_key_values
        ).logits
        for model in pair(family, device)
    ]
    assert_same(*logits)


@each_family
def test_a_model_that_wants_gradients_runs_and_refuses_them(family):
    model = copy.deepcopy(build(family, "tilewright", torch.device("cpu"))).requires_grad_()
    logits = model(torch.randint(VOCABULARY, (2, 12))).logits
    with pytest.raises(RuntimeError, match=r"(?i)backward"):
        logits.sum().backward()


def test_a_hook_on_an_indexer_is_still_called(device):
    model, picks = copy.deepcopy(build("deepseek_v32", "tilewright", device)), []
    model.model.layers[0].self_attn.indexer.register_forward_hook(lambda *x: picks.append(x[2]))
    ids = torch.randint(VOCABULARY, (1, 12), device=device)
    assert_same(model(ids).logits, build("deepseek_v32", "eager", device)(ids).logits)
    assert len(picks) == 1


def test_an_expansion_that_stores_its_weights_in_another_form(device, sparse_calls):
    model = copy.deepcopy(build("deepseek_v32", "eager", device))
    for layer in model.model.layers:
        torch.nn.utils.parametrizations.weight_norm(layer.self_attn.kv_b_proj)
    ids = torch.randint(VOCABULARY, (1, 12), device=device)
    wanted = model(ids).logits
    assert not sparse_calls()
    model.set_attn_implementation("tilewright")
    assert_same(model(ids).logits, wanted)
    assert sparse_calls() == CALLS["deepseek_v32"]


@each_family
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_close_to_fp32_as_eager_is(device, sparse_calls, family, autocast):
    """Rounding changes a few picks and experts, so the typical token is compared."""
    ids = torch.randint(VOCABULARY, (1, 48), device=device)
    exact = build(family, "eager", device)(ids).logits

    def error(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            logits = (model if autocast else copy.deepcopy(model).bfloat16())(ids).logits
        return (logits - exact).norm(dim=2).median()

    ours, eager = map(error, pair(family, device))
    assert ours < 2 * eager
    assert sparse_calls() == CALLS[family]
