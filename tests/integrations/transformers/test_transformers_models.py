"""Models give the logits of transformers' `eager` attention, in fp32."""

import copy
import re
from pathlib import Path

import pytest
import torch
from tiny_models import FAMILIES, VOCABULARY, build, pair, prompts
from transformers import AutoConfig, AutoModel, DynamicCache, StaticCache
from transformers.masking_utils import blockwise_overlay, create_causal_mask
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers import register

LEFT_PADDED = ("111111111111111", "000001111111111", "000000000000011")
GREEDY = {
    "max_new_tokens": 4,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
    "disable_compile": True,
}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


def mask_rows(calls):
    """The most rows that any call's mask had."""
    masks = [options.get("mask") for _, _, options in calls]
    return max((mask.shape[-2] for mask in masks if mask is not None), default=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation_from_left_padded_prompts(device, calls, family, cache):
    if cache == "static" and family in ("deepseek_v4", "llama4_text"):
        pytest.skip("transformers cannot generate from a static cache for this model")
    inputs = prompts(device, *LEFT_PADDED)
    found, wanted = (
        torch.stack(model.generate(**inputs, **GREEDY, cache_implementation=cache).logits)
        for model in pair(family, device)
    )
    assert_same(found, wanted)
    # Some releases give Gemma 4's last layers only the last row of the mask.
    assert mask_rows(calls) <= (cache == "static" or "gemma4" in family)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences(device, calls, family):
    ids = torch.randint(VOCABULARY, (2, 16), device=device)
    positions = torch.tensor([[*range(9), 0, *range(6)], [*range(2), *range(14)]], device=device)
    if family == "deepseek_v32" and hasattr(modeling_deepseek_v32, "create_compression_mask"):
        # That mask is not given the positions, so its indexer would choose keys across the texts.
        with pytest.raises(UnsupportedError, match="pass cu_seq_lens_q"):
            build(family, "tilewright", device)(ids, position_ids=positions, use_cache=False)
        return
    found, wanted = (
        model(ids, position_ids=positions, use_cache=False).logits for model in pair(family, device)
    )
    if family == "gpt_oss":  # Its `eager` attention lets the texts see each other.
        eager, texts = build(family, "eager", device), ids.view(1, -1).split([9, 1, 6, 2, 14], 1)
        wanted = torch.cat([eager(text).logits for text in texts], dim=1).view_as(found)
    assert_same(found, wanted)
    assert mask_rows(calls) == 0


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_a_prompt_in_pieces(device, calls, family, static, padded):
    """A static cache has more slots than keys, and an unpadded prompt comes with no mask."""
    ids, mask = prompts(device, *LEFT_PADDED).values()
    logits = []
    for model in pair(family, device):
        cache = StaticCache(model.config, 24) if static else DynamicCache(config=model.config)
        pieces = [
            model(
                ids[:, begin:end], mask[:, :end] if padded else None, past_key_values=cache
            ).logits
            for begin, end in ((0, 3), (3, 5), (5, 12), (12, 15))
        ]
        logits.append(torch.cat(pieces, dim=1)[mask.bool() | (not padded)])
    assert_same(*logits)
    assert mask_rows(calls) == 0


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "llama4_text"])
def test_right_padding_and_holes_match_at_padded_positions_too(device, calls, family):
    inputs = prompts(device, "1111111100", "1101101110")
    assert_same(*(model(**inputs).logits for model in pair(family, device)))
    assert family == "llama4_text" or mask_rows(calls) == 1


def test_nothing_but_padding(device):
    model = build("llama", "tilewright", device)
    assert model(**prompts(device, "000", "000")).logits.isfinite().all()


def test_a_callers_own_mask(device):
    ids, bias = torch.randint(VOCABULARY, (2, 9), device=device), torch.randn(2, 1, 9, 9)
    assert_same(*(model(ids, bias.to(device)).logits for model in pair("mistral", device)))


@pytest.mark.parametrize("term", ["block_sequence_ids", "or_mask_function"])
def test_an_unknown_pattern_gets_a_real_mask(device, calls, term):
    """Image tokens, for one, see each other in both directions."""
    ids, mask = prompts(device, "111111", "011111").values()
    blocks = torch.tensor([[-1, -1, 0, 0, 0, -1]] * 2, device=device)
    given = {term: blocks if term == "block_sequence_ids" else blockwise_overlay(blocks)}
    logits = []
    for model in pair("llama", device):
        made = create_causal_mask(model.config, model.model.embed_tokens(ids), mask, None, **given)
        logits.append(model(ids, made).logits[mask.bool()])
    assert_same(*logits)
    assert mask_rows(calls) == 6


def test_bounds_from_a_collator_part_sequences_even_with_a_cache(device):
    ours, eager = pair("llama", device)
    ids, bounds = torch.randint(VOCABULARY, (1, 9), device=device), torch.tensor([0, 4, 9])
    positions = torch.tensor([[*range(4), *range(5)]], device=device)
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds.to(device))
    wanted = torch.cat([eager(part).logits for part in ids.split([4, 5], dim=1)], dim=1)
    assert_same(ours(ids, position_ids=positions, **bounds).logits, wanted)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bert", {"intermediate_size": 32}),
        ("modernbert", {"intermediate_size": 32, "local_attention": 6, "pad_token_id": 0}),
        ("t5", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2}),
        ("bloom", {}),  # It has attention of its own, and only borrows the mask.
    ],
)
def test_other_kinds_of_model(device, family, sizes, padded):
    register()
    inputs = prompts(device, "1111111111", "1111111100" if padded else "1111111111")
    if family == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :4]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, **sizes}
    states = []
    for implementation in ("tilewright", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, vocab_size=VOCABULARY, initializer_range=0.2, **sizes)
        model = AutoModel.from_config(config, attn_implementation=implementation)
        states.append(model.to(device).eval()(**inputs).last_hidden_state)
    assert_same(*states)


def test_switching_a_loaded_t5_reaches_both_stacks(calls):
    register()
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2}
    config = AutoConfig.for_model("t5", vocab_size=VOCABULARY, **sizes)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    ids = torch.tensor([[3, 4, 5]])
    for name in ("tilewright", "eager"):
        model.set_attn_implementation(name)
        model(ids, decoder_input_ids=ids)
        assert len(calls) == 2 * 3  # Encoder, decoder and cross attention, and none under eager.


def test_padded_decoding_reads_the_cache_in_place(device, calls):
    model, (ids, mask) = (
        build("llama", "tilewright", device),
        prompts(device, *LEFT_PADDED).values(),
    )
    cache = model(ids[:, :-1], mask[:, :-1]).past_key_values
    model(ids[:, -1:], mask, past_key_values=cache)
    name, (_, k, v, *_), _ = calls[-1]
    assert name == "varlen_attention"
    assert k.data_ptr() == cache.layers[-1].keys.data_ptr()
    assert v.data_ptr() == cache.layers[-1].values.data_ptr()


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_bf16_is_as_close_to_fp32_as_eager_is(device, family):
    inputs = prompts(device, *("0" * pads + "1" * (150 - pads) for pads in (0, 37, 140)))

    ids, mask = inputs.values()

    def states(model):
        """The first layer's attention alone, as rounding may send a token to other experts."""
        found = []
        layer = model.model.layers[0].self_attn
        with layer.register_forward_hook(lambda _, __, result: found.append(result[0])):
            cache = model(ids[:, :-1], mask[:, :-1]).past_key_values
            model(ids[:, -1:], mask, past_key_values=cache)
        return found[0][mask[:, :-1].bool()].float(), found[1].float()

    wanted = states(build(family, "eager", device))
    ours, eager = (states(copy.deepcopy(model).bfloat16()) for model in pair(family, device))
    for step in range(2):  # Prefill, then decode.
        assert (ours[step] - wanted[step]).norm() < 2 * (eager[step] - wanted[step]).norm()


@pytest.mark.slow
def test_a_compiled_forward_with_a_static_cache():
    ours, eager = pair("llama", torch.device("cpu"))
    ours = copy.deepcopy(ours)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    inputs = {**prompts("cpu", *LEFT_PADDED), **GREEDY, "cache_implementation": "static"}
    assert_same(*(torch.stack(model.generate(**inputs).logits) for model in (ours, eager)))
    ids = inputs["input_ids"]
    assert_same(*(model(ids, use_cache=False).logits for model in (ours, eager)))


def test_dropout_is_refused():
    model = copy.deepcopy(build("llama", "tilewright", torch.device("cpu"))).train()
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(NotImplementedError, match="training mode"):
        model(torch.tensor([[3, 4]]))


def test_the_guides_examples_run():
    torch.manual_seed(0)
    page = Path(__file__).parents[3] / "docs" / "transformers.md"
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    assert examples
    exec(compile("\n".join(examples), page.name, "exec"), {})
