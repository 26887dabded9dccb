"""gpt-oss from a checkpoint with MXFP4 experts, against the model that transformers dequantises."""

import copy
from types import SimpleNamespace

import mxfp4_gpt_oss
import pytest
import torch
from accelerated import assert_near, randomised, work
from safetensors.torch import load_file
from tiny_models import COMMON, FAMILIES, prompts
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config, modeling_utils
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from tilewright.integrations import _inquiry
from tilewright.integrations.transformers import _mxfp4, accelerate, register
from tilewright.operators import get_operators

TOKENS = torch.tensor([[1, 5, 7, 11, 13, 17, 19, 23, 29]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    register()
    folder = tmp_path_factory.mktemp("gpt_oss")
    sizes = COMMON | FAMILIES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}
    config = AutoConfig.for_model("gpt_oss", **sizes)
    randomised(lambda: AutoModelForCausalLM.from_config(config), "cpu").save_pretrained(folder)
    return folder, mxfp4_gpt_oss.quantize(folder)


@pytest.fixture(autouse=True)
def on_the_cpu_alone(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with torch.no_grad():
        yield


def load(folder, **options):
    options = {"experts_implementation": "tilewright", "attn_implementation": "eager"} | options
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def logits_of(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def test_the_experts_run_as_they_are_stored(saved, products, device):
    folder, twin = saved
    model = load(folder).to(device)
    assert_near(logits_of(model), logits_of(twin))
    assert [(name, x[1].format, x[2].format) for name, x, _ in products] == [
        ("moe", *["mxfp4"] * 2)
    ] * 2

    tensors = (*model.named_parameters(), *model.named_buffers())
    held = sum(x.nbytes for name, x in tensors if "experts" in name)
    stored = load_file(folder / "model.safetensors")
    assert held == sum(x.nbytes for name, x in stored.items() if "experts" in name)


def test_the_values_are_those_that_transformers_reads(saved):
    folder, twin = saved
    gate_up, down = load(folder).model.layers[1].mlp.experts.weights()
    wanted = twin.model.layers[1].mlp.experts
    assert torch.equal(gate_up.dequantize().mT, wanted.gate_up_proj)
    assert torch.equal(down.dequantize().mT, wanted.down_proj)


def test_an_accelerated_layer_is_five_calls(saved, device):
    folder, twin = saved
    model = accelerate(load(folder).to(device))
    with work() as seen:
        found = logits_of(model)
    assert_near(found, logits_of(twin))
    assert seen.calls == {"gemm": 7, "append_attention": 2, "routed_moe": 2, "rms_norm": 1}
    batch, greedy = prompts("cpu", "0011111", "1111111"), {"max_new_tokens": 8, "do_sample": False}
    tokens = model.generate(**{name: x.to(device) for name, x in batch.items()}, **greedy)
    assert torch.equal(tokens.cpu(), twin.generate(**batch, **greedy))


def test_in_bf16(saved, device):
    folder, twin = saved
    model = load(folder, dtype=torch.bfloat16, attn_implementation="tilewright").to(device)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}  # As fast kernels need biases.
    for prepare in (lambda model: model, accelerate):
        error = (logits_of(prepare(model)) - logits_of(twin)).abs()
        assert error.median() < 0.05 * logits_of(twin).std()


def test_it_compiles(saved, device):
    folder, twin = saved
    block = load(folder).model.layers[0].mlp.to(device)
    x = torch.randn(1, 5, 64)
    found, _ = torch.compile(block, fullgraph=True, backend="aot_eager")(x.to(device))
    assert_near(found.cpu(), twin.model.layers[0].mlp(x)[0])


def test_it_saves_the_checkpoint_that_it_loaded(saved, tmp_path):
    folder, twin = saved
    copy.deepcopy(load(folder)).save_pretrained(tmp_path)
    first, second = (load_file(each / "model.safetensors") for each in (folder, tmp_path))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert_near(load(tmp_path)(TOKENS).logits, twin(TOKENS).logits)


def test_it_loads_a_state_dict_in_the_checkpoints_layout(saved):
    folder, twin = saved
    model, name = load(folder), "model.layers.0.mlp.experts.down_proj_blocks"
    state = model.state_dict()
    model.load_state_dict(state | {name: torch.zeros_like(state[name])})
    assert not torch.allclose(model(TOKENS).logits, twin(TOKENS).logits, atol=0.01)
    model.load_state_dict(state)
    assert_near(model(TOKENS).logits, twin(TOKENS).logits)
    with pytest.raises(ValueError, match="down_proj_blocks has shape"):
        model.load_state_dict(state | {name: state[name][:2]})
    del state[name]
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj_blocks"):
        model.load_state_dict(state)


def test_a_user_may_still_dequantise(saved):
    folder, twin = saved
    model = load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    assert model.model.layers[0].mlp.experts.down_proj.shape == (4, 96, 64)
    assert_near(model(TOKENS).logits, twin(TOKENS).logits)


@pytest.fixture
def quantizer(saved, monkeypatch):
    """Gives the class that would load the checkpoint. transformers' needs more packages to run."""
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)

    def choose(device_map=None, experts="tilewright"):
        config = AutoConfig.from_pretrained(saved[0])
        config._experts_implementation = experts
        return type(modeling_utils.get_hf_quantizer(config, None, device_map, True, {})[0])

    return choose


def test_transformers_keeps_what_is_not_ours(quantizer, monkeypatch):
    assert quantizer() is quantizer({"": "cpu"}) is quantizer("auto") is _mxfp4._Quantizer
    assert quantizer(experts=None) is quantizer(experts="eager") is Mxfp4HfQuantizer
    assert quantizer({"model": "cpu", "lm_head": "disk"}) is Mxfp4HfQuantizer
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert quantizer() is Mxfp4HfQuantizer


@pytest.mark.parametrize("never_run", [[], [True], [False, True]], ids=["none", "untried", "some"])
def test_the_library_decides_for_each_device(never_run, quantizer, monkeypatch):
    asked = set()
    on_gpu = [SimpleNamespace(metadata=SimpleNamespace(never_run=each)) for each in never_run]

    def answer(arguments):
        asked.add((str(arguments.w_down.device), tuple(arguments.w_down.shape)))
        return get_operators(arguments) if arguments.x.is_cpu else on_gpu

    monkeypatch.setattr(_inquiry, "get_operators", answer)
    wanted = _mxfp4._Quantizer if False in never_run else Mxfp4HfQuantizer
    assert quantizer({"": "cuda:0"}) is wanted
    assert asked == {("cuda:0", (4, 64, 96))}
    # With no device_map, the model may be on its way to the GPU.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    assert quantizer() is wanted
    assert quantizer({"": "cpu"}) is _mxfp4._Quantizer


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that cannot be reached")
def test_a_gpu_that_the_library_cannot_reach_has_no_kernels(quantizer):
    assert quantizer({"": "cuda:0"}) is Mxfp4HfQuantizer


def test_each_device_has_kernels(quantizer, device):
    assert quantizer({"": device}) is _mxfp4._Quantizer
