"""Packed texts stay apart in models that do not pass their marks down."""

import copy
import functools

import pytest
import torch
from tiny_models import COMMON, FAMILIES, VOCABULARY
from transformers import AutoConfig, AutoModel
from transformers.models.falcon import modeling_falcon

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers import register

LENGTHS = (9, 1, 6)
SMALL = {**COMMON, "intermediate_size": 32}
DECODER = {**SMALL, "num_key_value_heads": 2}


def multimodal(sections, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return {
        "text_config": {**DECODER, "hidden_size": 64, "rope_parameters": rope},
        "vision_config": {"depth": 1, "num_heads": 2, "patch_size": 2, **vision},
        "image_token_id": VOCABULARY - 1,
    }


SETTINGS = {
    "bert": SMALL,
    "roberta": SMALL,  # Its padding has position 0 here.
    "modernbert": {**SMALL, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "electra": SMALL,
    "layoutlm": SMALL,
    "qwen2_vl": multimodal([2, 3, 3], embed_dim=16, hidden_size=64),
    "glm4v": multimodal([2, 3, 3], hidden_size=16, out_hidden_size=64, intermediate_size=16),
    "deepseek_v32": {**COMMON, **FAMILIES["deepseek_v32"]},
    "falcon": COMMON,
    "nemotron": DECODER,
    "stablelm": DECODER,
}


@functools.cache
def build(family, implementation, device):
    if family == "falcon" and not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("its attention is its own in this release")
    register()
    config = AutoConfig.for_model(family, **SETTINGS[family])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModel.from_config(
            config, attn_implementation=implementation, experts_implementation="eager"
        )
    return model.to(device).eval().requires_grad_(False)


def pack(family, device):
    """A packed row, its positions, its bounds, and the states of its texts alone."""
    ids = torch.randint(2, VOCABULARY - 1, (1, sum(LENGTHS)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])[None]
    bounds = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    eager = build(family, "eager", device)
    texts = zip(ids.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True)
    alone = torch.cat([eager(text, position_ids=at)[0] for text, at in texts], dim=1)
    return ids, positions, {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}, alone


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "qwen2_vl", "glm4v"])
def test_positions_alone_part_the_texts(device, calls, family):
    ids, positions, _, alone = pack(family, device)
    assert_same(build(family, "tilewright", device)(ids, position_ids=positions)[0], alone)
    assert {name for name, _, _ in calls} == {"varlen_attention"}


@pytest.mark.parametrize("family", ["falcon", "nemotron", "stablelm"])
@pytest.mark.parametrize("masked", [False, True])
def test_bounds_alone_part_the_texts(device, family, masked):
    ids, _, bounds, alone = pack(family, device)
    mask = torch.ones_like(ids) if masked else None
    assert_same(build(family, "tilewright", device)(ids, attention_mask=mask, **bounds)[0], alone)


@pytest.mark.parametrize("family", ["layoutlm", "deepseek_v32"])
def test_positions_that_cannot_be_applied_raise_and_the_advice_works(device, family):
    ids, positions, bounds, alone = pack(family, device)
    model = build(family, "tilewright", device)
    try:
        assert_same(model(ids, position_ids=positions)[0], alone)
    except UnsupportedError as refusal:
        assert "pass cu_seq_lens_q" in str(refusal)
    assert_same(model(ids, position_ids=positions, **bounds)[0], alone)
    assert_same(model(ids)[0], build(family, "eager", device)(ids)[0])  # No marks linger.


def test_marks_are_found_however_the_model_is_switched_and_called(device):
    ids, positions, _, alone = pack("electra", device)
    model = copy.deepcopy(build("electra", "eager", device))
    joined = model(ids, position_ids=positions)[0]
    model.set_attn_implementation("tilewright")
    assert_same(model.forward(ids, None, None, positions)[0], alone)
    model.set_attn_implementation("eager")
    assert_same(model(ids, position_ids=positions)[0], joined)


def test_positions_with_several_axes_restart_where_all_do(device):
    ids, positions, _, alone = pack("qwen2_vl", device)
    model = build("qwen2_vl", "tilewright", device)
    assert_same(model(ids, position_ids=positions.expand(3, -1, -1))[0], alone)


def test_an_image_is_neither_parted_nor_taken_for_the_texts(device):
    """Its rows and columns restart, and it has as many patches as the row has tokens."""
    ids = torch.randint(2, VOCABULARY - 1, (1, 16), device=device)
    ids[:, :4] = VOCABULARY - 1
    grid = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]], device=device)
    positions = torch.cat((grid, torch.arange(2, 14, device=device).expand(3, -1)), 1)[:, None]
    image = {
        "pixel_values": torch.randn(16, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
    }
    ours, eager = (build("qwen2_vl", name, device) for name in ("tilewright", "eager"))
    wanted = eager(ids, position_ids=positions, **image)[0]
    assert_same(ours(ids, position_ids=positions, **image)[0], wanted)
    positions[..., 10:] -= 8  # A second text.
    assert_same(ours(ids, position_ids=positions, **image)[0][:, :10], wanted[:, :10])


@pytest.mark.parametrize(
    ("family", "ids", "positions", "masked"),
    [
        ("roberta", [5, 6, 7, 0, 0], [1, 2, 3, 0, 0], False),
        ("roberta", [0, 0, 5, 6, 7], [0, 0, 1, 2, 3], False),
        ("bert", [5, 6, 7, 8, 9], [0, 0, 0, 0, 0], False),
        ("bert", [5, 6, 7, 8, 9], [0, 1, 2, 1, 2], False),
        ("bert", [5, 6, 7, 8, 9], [0, 1, 2, 0, 1], True),
        ("layoutlm", [5, 6, 7, 8, 9], [0, 1, 2, 3, 4], False),
    ],
)
def test_other_positions_are_as_under_eager(device, family, ids, positions, masked):
    ids, positions = (torch.tensor([row], device=device) for row in (ids, positions))
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids) if masked else None}
    assert_same(*(build(family, x, device)(ids, **inputs)[0] for x in ("tilewright", "eager")))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "stablelm"])
def test_under_torch_compile(family):
    torch.compiler.reset()
    device = torch.device("cpu")
    ids, positions, bounds, alone = pack(family, device)
    marks = {"position_ids": positions} if family == "bert" else bounds
    model = torch.compile(build(family, "tilewright", device), fullgraph=True, backend="eager")
    assert_same(model(ids, **marks)[0], alone)
