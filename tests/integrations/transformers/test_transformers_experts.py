"""`experts_implementation="tilewright"` gives the results of transformers' `eager` experts."""

import copy
import functools
import importlib
import inspect
import re
from pathlib import Path
from types import MethodType
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import EXPERTS_ONLY, build, prompts
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

from tilewright.integrations.transformers import _experts, register

EXPERTS, HIDDEN, WIDTH, TOP_K = 5, 256, 128, 2
FAMILIES = ("qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4", *EXPERTS_ONLY)
# They have no gate, a gate that `moe` lacks, or a norm after each expert.
NOT_FUSED = (
    "NemotronHExperts",
    "ErgoExperts",
    "MuseSparkExperts",
    "BailingHybridExperts",
    "Step3p7Experts",
    "Inkling2Experts",
    "Inkling2LoopExperts",
)


def every_experts_class():
    pattern = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in pattern.findall(path.read_text(encoding="utf-8")):
            yield pytest.param(f"{path.parent.name}.{path.stem}", name, id=name)


class AnyConfig:
    """Answers to every family's names for the same few sizes."""

    _experts_implementation = "eager"
    hidden_size = moe_hidden_size = HIDDEN
    hidden_act = mlp_hidden_act = "silu"
    hidden_activation = "gelu_pytorch_tanh"
    moe_latent_size = None
    swiglu_limit, swiglu_alpha = 1.5, 1.3
    swiglu_limits = (1.5,)
    use_bias = limit_after_act = False
    expert_ffn_hidden_size = WIDTH
    mlp_gate_softcap = mlp_up_softcap = 2.0
    rms_norm_eps = post_norm_eps = 1e-5

    def __getattr__(self, name):
        if name.endswith("intermediate_size"):
            return WIDTH
        if name.endswith("experts") or name == "moe_k":
            return EXPERTS
        raise AttributeError(name)


def make(module, name, device):
    register()
    kind = getattr(importlib.import_module(f"transformers.models.{module}"), name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    experts = kind(AnyConfig(), **layer).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(std=0.25)  # Large enough to reach every limit.
    return experts.to(device)


def routed(device, tokens=19):
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device=device), ids, weights


def forward(experts, implementation, *inputs):
    experts.config._experts_implementation = implementation
    return experts(*inputs)


def error(found, wanted):
    return (found.float() - wanted).norm() / wanted.norm()


def used(products):
    return {name for name, _, _ in products}


@pytest.fixture
def mixtral(device):
    return make("mixtral.modeling_mixtral", "MixtralExperts", device)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation(device, products, family):
    inputs = prompts(device, "111111111", "000011111")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (
        torch.stack(build(family, name, device, name).generate(**inputs, **options).logits)
        for name in ("tilewright", "eager")
    )
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)
    assert used(products) == {"moe"}


@pytest.mark.parametrize(("module", "name"), list(every_experts_class()))
def test_every_class_of_experts_with_sentinels(device, products, module, name):
    experts = make(module, name, device)
    x, ids, weights = routed(device)
    remote = ids == 1
    wanted = forward(experts, "eager", x, ids, weights.masked_fill(remote, 0))
    found = forward(experts, "tilewright", x, ids.masked_fill(remote, EXPERTS), weights)
    assert error(found, wanted) < 1e-5
    assert used(products) == {"grouped_gemm" if name in NOT_FUSED else "moe"}


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "MixtralExperts"),
        ("gpt_oss", "GptOssExperts"),
        ("nemotron_h", "NemotronHExperts"),
    ],
)
def test_16_bits_are_as_close_to_fp32_as_eager_is(device, family, name, dtype, tokens):
    narrow = make(f"{family}.modeling_{family}", name, device).to(dtype)
    x, ids, weights = routed(device, tokens)
    x, weights = x.to(dtype), weights.to(dtype)
    found = forward(narrow, "tilewright", x, ids, weights)
    eager = forward(narrow, "eager", x, ids, weights)
    wanted = narrow.float()(x.float(), ids, weights.float())
    assert found.dtype == dtype
    assert error(found, wanted) < 2 * error(eager, wanted)


@pytest.mark.parametrize(
    "activation", ["swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "mish"]
)
def test_activations(device, products, mixtral, activation):
    mixtral.act_fn = transformers.activations.ACT2FN[activation]
    x, ids, weights = routed(device)
    found, wanted = (
        forward(mixtral, name, x / 4, ids, weights) for name in ("tilewright", "eager")
    )
    assert error(found, wanted) < 1e-5
    assert used(products) == {"grouped_gemm" if activation == "mish" else "moe"}


def test_a_gate_of_the_users_own(device, products):
    experts = make("gpt_oss.modeling_gpt_oss", "GptOssExperts", device)
    experts._apply_gate = MethodType(lambda _, both: both[:, ::2].tanh() - both[:, 1::2], experts)
    inputs = routed(device)
    assert error(*(forward(experts, name, *inputs) for name in ("tilewright", "eager"))) < 1e-5
    assert used(products) == {"grouped_gemm"}


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_no_tokens(device, mixtral, activation):
    mixtral.act_fn = transformers.activations.ACT2FN[activation]
    assert forward(mixtral, "tilewright", *routed(device, 0)).shape == (0, HIDDEN)


def test_fp32_states_meet_bf16_weights(device, mixtral):
    inputs = routed(device)
    found = forward(copy.deepcopy(mixtral).bfloat16(), "tilewright", *inputs)
    assert found.dtype == torch.float32
    assert error(found, forward(mixtral, "eager", *inputs)) < 0.02


def in_fp8(device, scales=torch.float32, **settings):
    """Quantised experts, and the same with their weights in fp32, which `eager` runs anywhere."""
    register()
    config = AnyConfig()
    vars(config).update(swiglu_limit=None, swiglu_alpha=None, hidden_activation="silu")
    vars(config).update({"mlp_gate_softcap": None, "mlp_up_softcap": None, **settings})
    kind = use_experts_implementation(
        type("Quantised", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    narrow = kind(config, block_size=(128, 128)).requires_grad_(False).to(device)
    wide = copy.deepcopy(narrow)
    for name in ("gate_up_proj", "down_proj"):
        values, scale = getattr(narrow, name), getattr(narrow, f"{name}_scale_inv")
        values.copy_(torch.randn(values.shape))
        scale.data = (2.0 ** torch.randint_like(scale, -5, -2)).to(scales)
        by_value = scale.float().repeat_interleave(128, 1).repeat_interleave(128, 2)
        getattr(wide, name).data = values.float() * by_value
    return narrow, wide


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scales": torch.bfloat16},
        {"scales": torch.float8_e8m0fnu},
        {"swiglu_limit": 1.5},
        {"swiglu_limit": 1.5, "swiglu_alpha": 1.3},
        {"swiglu_limit": 0.5, "limit_after_act": True},
        {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 2.0},
    ],
    ids=str,
)
def test_a_checkpoint_in_fp8_blocks(device, products, settings):
    narrow, wide = in_fp8(device, **settings)
    x, ids, weights = routed(device)
    found = forward(narrow, "tilewright", x.bfloat16(), ids, weights)
    assert error(found, forward(wide, "eager", x, ids, weights)) < 0.1
    own_gate = getattr(narrow, "limit_after_act", False) or getattr(narrow, "gate_softcap", None)
    assert used(products) == {"grouped_gemm" if own_gate else "moe"}


def test_other_fp8_schemes_are_refused(device):
    narrow, _ = in_fp8(device)
    narrow.activation_scheme = "static"
    with pytest.raises(NotImplementedError, match="'static'"):
        forward(narrow, "tilewright", *routed(device))


def test_a_stock_class_whose_gate_has_changed(device, products, monkeypatch):
    """It keeps its name, and differs only at values that few inputs reach."""
    experts = make("gpt_oss.modeling_gpt_oss", "GptOssExperts", device)
    x, ids, weights = routed(device)
    forward(experts, "tilewright", x, ids, weights)
    stock = type(experts)._apply_gate
    changed = functools.wraps(stock)(lambda self, both: stock(self, both) + (both[..., ::2] > 300))
    monkeypatch.setattr(type(experts), "_apply_gate", changed)
    products.clear()
    found, wanted = (
        forward(experts, name, x * 50, ids, weights) for name in ("tilewright", "eager")
    )
    assert error(found, wanted) < 1e-4
    assert used(products) == {"grouped_gemm"}


def test_the_probe_runs_again_only_when_a_setting_changes(device, monkeypatch):
    experts, inputs = make("gpt_oss.modeling_gpt_oss", "GptOssExperts", device), routed(device)
    probe = mock.Mock(wraps=_experts.fusable_gate)
    monkeypatch.setattr(_experts, "fusable_gate", probe)
    for limit in (7.0, 7.0, 0.5):
        experts.limit = limit
        assert error(*(forward(experts, name, *inputs) for name in ("tilewright", "eager"))) < 1e-5
    assert probe.call_count == 2


def test_the_probe_leaves_the_random_state_alone(mixtral, device):
    inputs, state = routed(device), torch.get_rng_state()
    forward(mixtral, "tilewright", *inputs)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_layer_that_does_more_than_its_attributes_say_is_refused(device, mixtral):
    stock = type(mixtral).forward.__wrapped__

    @use_experts_implementation
    class Scaled(type(mixtral)):
        def forward(self, *inputs):
            return stock(self, *inputs) * 1.01

    mixtral.__class__ = Scaled
    with pytest.raises(NotImplementedError, match="Scaled computes"):
        forward(mixtral, "tilewright", *routed(device))


def test_the_general_path_weights_an_expert_before_rounding_it(device, mixtral):
    mixtral.half().act_fn = torch.nn.Mish()
    mixtral.gate_up_proj.fill_(32 / HIDDEN)
    mixtral.down_proj.fill_(1.0)
    x, ids, weights = routed(device)
    found = forward(mixtral, "tilewright", torch.ones_like(x).half(), ids, weights * 0 + 1 / 16)
    assert (found == 32 * 32 * WIDTH * TOP_K / 16).all()


def test_compiled_layers_do_not_share_a_verdict():
    torch.compiler.reset()
    inputs = routed("cpu")
    for limit in (7.0, 0.5):
        experts = make("gpt_oss.modeling_gpt_oss", "GptOssExperts", "cpu")
        experts.limit = limit
        wanted = forward(experts, "eager", *inputs)
        compiled = torch.compile(experts, fullgraph=True, backend="eager")
        assert error(forward(compiled, "tilewright", *inputs), wanted) < 1e-5


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_compiles_as_one_graph(activation):
    experts = make("mixtral.modeling_mixtral", "MixtralExperts", "cpu")
    experts.act_fn = transformers.activations.ACT2FN[activation]
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 30):
        inputs = routed("cpu", tokens)
        assert torch.equal(forward(experts, "tilewright", *inputs), compiled(*inputs))
