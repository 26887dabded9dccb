"""`experts_implementation="tilewright"` gives the results of transformers' `eager` experts."""

import copy
import importlib
import re
from pathlib import Path
from types import MethodType

import pytest
import torch
import transformers
from tiny_models import EXPERTS_ONLY, build, prompts
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

import tilewright as tw
from tilewright.integrations.transformers import register

EXPERTS, HIDDEN, WIDTH, TOP_K = 5, 256, 128, 2
FAMILIES = ("qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4", *EXPERTS_ONLY)
NOT_FUSED = ("NemotronHExperts",)  # It has no gate.


def every_experts_class():
    pattern = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in pattern.findall(path.read_text(encoding="utf-8")):
            yield pytest.param(f"{path.parent.name}.{path.stem}", name, id=name)


class AnyConfig:
    """Answers to every family's names for the same few sizes."""

    _experts_implementation = "eager"
    hidden_size = HIDDEN
    hidden_act = mlp_hidden_act = "silu"
    hidden_activation = "gelu_pytorch_tanh"
    moe_latent_size = None
    swiglu_limit, swiglu_alpha = 1.5, 1.3
    use_bias = False

    def __getattr__(self, name):
        if name.endswith("intermediate_size"):
            return WIDTH
        if name.endswith("experts") or name == "moe_k":
            return EXPERTS
        raise AttributeError(name)


def make(module, name, device):
    register()
    kind = getattr(importlib.import_module(f"transformers.models.{module}"), name)
    experts = kind(AnyConfig()).requires_grad_(False)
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


def test_a_checkpoint_in_fp8_blocks(device, products, mixtral):
    config = AnyConfig()
    config.swiglu_limit = config.swiglu_alpha = None
    config.hidden_activation = "silu"
    experts = FP8Experts(config, block_size=(128, 128)).requires_grad_(False).to(device)
    for name in ("gate_up_proj", "down_proj"):
        values, scale = tw.quantize(getattr(mixtral, name), (128, 128))
        getattr(experts, name).copy_(values)
        getattr(experts, f"{name}_scale_inv").copy_(scale)
    experts.is_transposed = False
    x, ids, weights = routed(device)
    function = ALL_FP8_EXPERTS_FUNCTIONS.get_interface("tilewright", None)
    assert error(function(experts, x.bfloat16(), ids, weights), mixtral(x, ids, weights)) < 0.1
    assert used(products) == {"moe"}

    experts.activation_scheme = "static"
    with pytest.raises(NotImplementedError, match="'static'"):
        function(experts, x.bfloat16(), ids, weights)


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_compiles_as_one_graph(activation):
    experts = make("mixtral.modeling_mixtral", "MixtralExperts", "cpu")
    experts.act_fn = transformers.activations.ACT2FN[activation]
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 30):
        inputs = routed("cpu", tokens)
        assert torch.equal(forward(experts, "tilewright", *inputs), compiled(*inputs))
