"""Each keyword that a model gives to attention is used, known to be harmless, or an error."""

import pytest
import torch
from tiny_models import build
from transformers import AttentionInterface

from tilewright.integrations.transformers import register

BATCH, HEADS, LENGTH, DIM = 2, 4, 6, 16


def attend(q, k, v, **keywords):
    register()
    out, _ = AttentionInterface()["tilewright"](torch.nn.Module(), q, k, v, None, **keywords)
    return out.transpose(1, 2)


@pytest.fixture
def qkv(device):
    return torch.randn(3, BATCH, HEADS, LENGTH, DIM, device=device)


@pytest.mark.parametrize("value", [torch.ones(3), 0.5, True, False, "log"])
def test_an_unknown_keyword_raises(value):
    model = build("llama", "tilewright", torch.device("cpu"))
    with pytest.raises(NotImplementedError, match="temperature_of_heads"):
        model(torch.tensor([[3, 4]]), temperature_of_heads=value)


def test_none_and_the_inputs_of_other_parts_are_harmless():
    model, ids = build("llama", "tilewright", torch.device("cpu")), torch.tensor([[3, 4]])
    extras = {"token_type_ids": ids * 0, "num_items_in_batch": torch.tensor(2), "anything": None}
    assert torch.equal(model(ids, **extras, output_attentions=False).logits, model(ids).logits)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("shape", [(BATCH, HEADS, LENGTH, 1), (HEADS,)])
def test_sinks(device, qkv, shape, bounded):
    q, k, v = qkv
    sinks = torch.randn(shape, device=device) + 1
    column = sinks.view(-1, 1, 1) if len(shape) == 1 else sinks
    logits = torch.cat((q @ k.mT / DIM**0.5, column.expand(BATCH, HEADS, LENGTH, 1)), dim=-1)
    rows = torch.arange(BATCH + 1, device=device) * LENGTH if bounded else None
    found = attend(q, k, v, sinks=sinks, cu_seq_lens_q=rows, cu_seq_lens_k=rows)
    torch.testing.assert_close(found, logits.softmax(-1)[..., :-1] @ v, atol=1e-5, rtol=1e-5)


def test_indices_outside_the_keys_choose_none(device, qkv):
    q, k, v = qkv
    indices = torch.tensor([2, -1, 4, LENGTH], device=device).expand(BATCH, LENGTH, -1)
    wanted = (q @ k[:, :, [2, 4]].mT / DIM**0.5).softmax(-1) @ v[:, :, [2, 4]]
    torch.testing.assert_close(attend(q, k, v, indices=indices), wanted, atol=1e-5, rtol=1e-5)
