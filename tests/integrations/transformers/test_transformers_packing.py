"""Each text of a packed batch gets the logits that it gets alone."""

import copy

import pytest
import torch
from tiny_models import VOCABULARY, build, pair
from torch.nn.functional import pad
from transformers import DataCollatorWithFlattening, StaticCache

from tilewright.integrations._arguments import UnsupportedError

LENGTHS = (9, 1, 11)  # No text begins on the edge of a chunk, and two outgrow every window.
FAMILIES = ("llama", "gemma2", "gpt_oss", "llama4_text")


def collate(device, family, lengths=LENGTHS, bounds=False):
    """A collator's batch, and the logits of its texts alone."""
    texts = [torch.randint(2, VOCABULARY, (length,)) for length in lengths]
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=bounds)
    batch = collator([{"input_ids": text} for text in texts])
    del batch["labels"]
    eager = build(family, "eager", device)
    wanted = torch.cat([eager(text[None].to(device)).logits for text in texts], dim=1)
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}, wanted


def with_padding(batch, left, right):
    rows = {name: batch[name] for name in ("input_ids", "position_ids")}
    rows["attention_mask"] = torch.ones_like(batch["input_ids"])
    return batch | {name: pad(row, (left, right)) for name, row in rows.items()}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("padding", [None, (0, 0), (0, 3), (4, 0), (2, 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_bounds_and_a_mask_combine(device, family, padding, use_cache):
    batch, wanted = collate(device, family, bounds=True)
    batch = batch if padding is None else with_padding(batch, *padding)
    logits = build(family, "tilewright", device)(**batch, use_cache=use_cache).logits
    assert_same(logits if padding is None else logits[batch["attention_mask"].bool()][None], wanted)


def test_bounds_may_count_the_padding(device):
    batch, wanted = collate(device, "llama", bounds=True)
    batch = with_padding(batch, 3, 0)
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = pad(batch["cu_seq_lens_q"] + 3, (1, 0))
    assert_same(build("llama", "tilewright", device)(**batch).logits[:, 3:], wanted)


def test_bounds_and_a_callers_own_mask(device):
    batch, wanted = collate(device, "llama", bounds=True)
    causal = torch.ones(1, 1, sum(LENGTHS), sum(LENGTHS), dtype=torch.bool, device=device).tril()
    assert_same(build("llama", "tilewright", device)(**batch, attention_mask=causal).logits, wanted)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_positions_that_restart_part_the_texts_despite_a_cache(device, calls, family, static):
    (first, one), (second, other) = (collate(device, family, x) for x in (LENGTHS, (14, 7)))
    batch = {name: torch.cat((first[name], second[name])) for name in first}
    model = build(family, "tilewright", device)
    cache = StaticCache(model.config, 32) if static else None
    assert_same(model(**batch, past_key_values=cache).logits, torch.cat((one, other)))
    assert all(options.get("mask") is None for _, _, options in calls)


def test_a_text_may_begin_after_a_cached_one_ends(device):
    batch, wanted = collate(device, "llama")
    model = build("llama", "tilewright", device)
    cache = model(**{name: row[:, :5] for name, row in batch.items()}).past_key_values
    rest = {name: row[:, 5:] for name, row in batch.items()}
    assert_same(model(**rest, past_key_values=cache).logits, wanted[:, 5:])


@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
@pytest.mark.parametrize(
    ("positions", "masked"),
    [
        ([0, 1, 2, 7, 8, 9, 20, 21], False),
        ([5, 6, 7, 2, 3, 4, 5, 6], False),
        ([0, 1, 2, 3] * 2, True),
    ],
)
def test_other_positions_are_as_under_eager(device, family, positions, masked):
    ids = torch.randint(2, VOCABULARY, (1, 8), device=device)
    inputs = {"position_ids": torch.tensor([positions], device=device)}
    inputs["attention_mask"] = torch.ones_like(ids) if masked else None
    assert_same(*(model(ids, **inputs).logits for model in pair(family, device)))


def test_other_implementations_are_left_alone(device):
    batch, _ = collate(device, "llama")
    eager = build("llama", "eager", device)
    joined = eager(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits
    assert_same(eager(**batch).logits, joined)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["positions", "bounds", "padded"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_under_torch_compile(family, form):
    torch.manual_seed(0)
    torch.compiler.reset()
    device = torch.device("cpu")
    batch, wanted = collate(device, family, bounds=form != "positions")
    batch = with_padding(batch, 0, 3) if form == "padded" else batch
    model = copy.deepcopy(
        build(family, "tilewright", device, "tilewright" if family == "gpt_oss" else "eager")
    )
    logits = torch.compile(model, fullgraph=True, backend="eager")(**batch).logits
    assert_same(logits[:, : sum(LENGTHS)], wanted)


@pytest.mark.parametrize("padded", [False, True])
def test_sparse_attention_is_right_or_refuses(device, padded):
    """Its indexer chooses keys before attention, from what the release tells it of the texts."""
    batch, wanted = collate(device, "deepseek_v32", bounds=True)
    if padded:
        batch = with_padding(batch, 0, 3)
        ends = pad(batch["cu_seq_lens_q"], (0, 1), value=sum(LENGTHS) + 3)
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = ends
    try:
        logits = build("deepseek_v32", "tilewright", device)(**batch).logits
    except UnsupportedError as refusal:
        assert "across the texts" in str(refusal)
        assert padded  # The message's advice works.
    else:
        assert_same(logits[:, : sum(LENGTHS)], wanted)


def test_bounds_that_leave_out_cached_keys_are_refused(device):
    batch, _ = collate(device, "llama", bounds=True)
    model = build("llama", "tilewright", device)
    cache = model(batch["input_ids"][:, :3]).past_key_values
    with pytest.raises(UnsupportedError, match="cu_seq_lens_q"):
        model(**batch, past_key_values=cache)
