"""An accelerated model is still its owner's: to hook, wrap, train, convert, copy and save."""

import copy
import inspect
import pickle

import pytest
import safetensors.torch
import torch
from accelerated import KNOWN, SIZES, assert_near, over, randomised, shared_twins, twins, work
from tiny_models import COMMON, VOCABULARY, build, prompts
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    DynamicLayer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    StaticCache,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from tilewright.integrations.transformers import accelerate


@pytest.fixture
def ids(device):
    with torch.no_grad():
        yield torch.randint(3, VOCABULARY, (2, 9), device=device)


def compare(model, eager, *args, **kwargs):
    """Checks the logits, and counts the library's calls."""
    with work() as seen:
        found = model(*args, **kwargs).logits
    assert_near(found, eager(*args, **kwargs).logits)
    return seen.calls


@pytest.mark.parametrize("family", KNOWN)
def test_outputs_are_as_before(device, ids, family):
    model, eager = twins(family, device)
    extras = {"output_attentions": True}
    if family in ("qwen3_moe", "gpt_oss"):
        extras["output_router_logits"] = True
    embeddings = eager.get_input_embeddings()(ids)
    for given in (
        {"input_ids": ids, "labels": ids, "output_hidden_states": True},
        {"input_ids": ids, "labels": ids, **extras},
        {"inputs_embeds": embeddings, "logits_to_keep": 2},
    ):
        found, wanted = (each(**given, use_cache=False) for each in (model, eager))
        assert type(found) is type(wanted)
        assert_near(dict(found), dict(wanted))
    as_tuples = (each.model(ids, use_cache=False, return_dict=False) for each in (model, eager))
    assert_near(*as_tuples)
    assert compare(model, eager, ids)["append_attention"] == 2  # Despite the recording hooks.
    assert inspect.signature(model.model.forward) == inspect.signature(eager.model.forward)
    with pytest.raises(ValueError, match="exactly one"):
        model(ids, inputs_embeds=embeddings)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer, self.weight = base, base.weight

    def forward(self, x):
        return self.base_layer(x) + x[..., :1]


def wrap(layer):
    layer.self_attn.v_proj = LowRank(layer.self_attn.v_proj)


def subclass(module):
    own = type(module)
    doubled = {"forward": lambda *args, **kwargs: 2 * own.forward(*args, **kwargs)}
    module.__class__ = type(own.__name__, (own,), doubled)


def parametrise(layer):
    nn.utils.parametrize.register_parametrization(layer.mlp.up_proj, "weight", nn.Tanh())


CHANGES = {
    "wrapped": wrap,
    "subclass": subclass,
    "subclass of a part": lambda layer: subclass(layer.input_layernorm),
    "parametrised": parametrise,
    "patched": lambda layer: setattr(layer.mlp, "forward", torch.sin),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "hook": lambda layer: layer.mlp.act_fn.register_forward_hook(lambda _, args, out: -out),
    "pre-hook": lambda layer: layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "one bias fewer": lambda layer: setattr(layer.self_attn.k_proj, "bias", None),
}


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_runs_its_own_code(device, ids, change, before):
    model, eager = twins("llama", device, "sdpa")
    model = copy.deepcopy(eager) if before else model
    for each in (model, eager):
        CHANGES[change](each.model.layers[0])
    if before:
        accelerate(model)
    assert compare(model, eager, ids) == {"gemm": 5, "rope": 1, "attention": 1}
    inputs = {**prompts(device, "11111", "00111"), "max_new_tokens": 3}
    assert model.generate(**inputs).equal(eager.generate(**inputs))


def test_a_patched_class_runs_its_own_code(device, ids, monkeypatch):
    model, eager = shared_twins("llama", device)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
        assert compare(model, eager, ids) == {"gemm": 1}
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert compare(model, eager, ids) == {"gemm": 1}


def no_attention(module, q, *args, **kwargs):
    return q.transpose(1, 2), None


def no_mask(**kwargs):
    return None


def negated(cache, keys, values, *args, **kwargs):
    return keys, -values


PATCHES = {
    "attention": (modeling_llama, "eager_attention_forward", no_attention),
    "rope": (modeling_llama, "rotate_half", torch.neg),
    "mask": (modeling_llama, "create_causal_mask", no_mask),
    "cache": (DynamicCache, "update", negated),
    "cache's layer": (DynamicLayer, "update", negated),
}


@pytest.mark.parametrize("patched", PATCHES)
def test_a_patched_function_is_called(device, ids, monkeypatch, patched):
    model, eager = shared_twins("llama", device)
    monkeypatch.setattr(*PATCHES[patched])
    assert not compare(model, eager, ids)["append_attention"]


@pytest.mark.parametrize("own", ["attention", "one layer's attention", "mask", "experts"])
def test_a_registered_implementation_is_called(device, ids, monkeypatch, own):
    attention = no_attention if "attention" in own else ALL_ATTENTION_FUNCTIONS["sdpa"]
    mask = no_mask if own == "mask" else ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "mine", attention)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "mine", mask)
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda _, x, *args: x)
    model, eager = twins("qwen3_moe", device)
    for each in (model, eager):
        first = each.model.layers[0].self_attn
        if own == "one layer's attention":
            first.config = copy.deepcopy(first.config)
        first.config._attn_implementation = "mine"
        each.config._experts_implementation = "mine" if own == "experts" else "eager"
    assert compare(model, eager, ids) == {"gemm": 1}


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_rope_that_does_not_fit_the_heads_is_still_an_error(device, ids, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0, "partial_rotary_factor": 0.5}
    for model in twins("llama", device, rope_parameters=rope):
        with pytest.raises(RuntimeError, match="must match the size"):
            model(ids)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_final_norm_in_fp32_gives_the_type_that_it_gave(device, ids, family):
    decoders = [each.model.bfloat16() for each in twins(family, device)]
    for decoder in decoders:
        decoder.norm.float()
    found, wanted = (decoder(ids).last_hidden_state.dtype for decoder in decoders)
    assert found == wanted


def test_other_models_are_left_alone(device, ids):
    model, _ = shared_twins("llama", device)
    sibling = type(model)(model.config).to(device)
    stranger = accelerate(copy.deepcopy(build("mixtral", "eager", device)))
    with work() as seen:
        sibling(ids), stranger(ids)
    assert not seen.calls
    with pytest.raises(TypeError, match="but is a str"):
        accelerate("llama")


@pytest.mark.parametrize("kind", ["after", "before", "keywords"])
def test_hooks_on_a_layer_see_and_steer_it(device, ids, kind):
    model, eager = twins("gemma2", device)
    kept = {model: [], eager: []}
    for each, seen in kept.items():

        def steer(layer, args, out=None, seen=seen):
            seen += [args[0], args[0] if out is None else out]
            return seen[-1] + 1

        layer = each.model.layers[0]
        if kind == "after":
            layer.register_forward_hook(steer)
        elif kind == "before":
            layer.register_forward_pre_hook(steer)
        else:
            layer.register_forward_hook(
                lambda _, args, given, out: out + given["position_ids"][..., None], with_kwargs=True
            )
    assert compare(model, eager, ids)["gemm"] == 9
    assert_near(kept[model], kept[eager])
    assert model.generate(ids, max_new_tokens=3).equal(eager.generate(ids, max_new_tokens=3))


def bytes_held(model):
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in model.parameters()}
    return sum(each.nbytes() for each in storages.values())


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_oss"])
def test_weights_are_held_once_and_saved_as_before(device, ids, family, tmp_path):
    model, eager = twins(family, device)
    assert accelerate(model) is model
    assert bytes_held(model) == bytes_held(eager)
    assert list(model.state_dict()) == list(eager.state_dict())
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=0, rtol=0)
    safetensors.torch.save_model(model, tmp_path / "weights")
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert type(loaded) is type(eager)
    assert compare(accelerate(loaded.to(device)), eager, ids)["append_attention"] == 2


def test_new_weights_take_effect(device, ids):
    model, eager = twins("llama", device)
    for assign in (False, True):
        state = {name: x * 0.9 for name, x in eager.state_dict().items()}
        eager.load_state_dict(state)
        model.load_state_dict(state, assign=assign)
        assert compare(model, eager, ids)["append_attention"] == 2
    for each in (model, eager):
        each.state_dict()["model.layers.1.mlp.up_proj.weight"].neg_()
    assert compare(model, eager, ids)["append_attention"] == 2
    for each in (model, eager):
        each.half().cpu().float().to(device)
    with torch.inference_mode():
        assert compare(model, eager, ids)["append_attention"] == 2
    assert bytes_held(model) == bytes_held(eager)
    assert not any(x.is_inference() for x in model.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_and_has_its_own_weights(device, ids, clone):
    model, eager = twins("qwen2", device)
    copied = clone(model)
    for parameter in model.parameters():
        parameter.zero_()
    del model
    assert compare(copied, eager, ids)["append_attention"] == 2
    assert copied.generate(ids, max_new_tokens=3).equal(eager.generate(ids, max_new_tokens=3))


def test_a_replica_runs_itself_and_not_the_original(device, ids):
    layer = shared_twins("llama", device)[0].model.layers[0]
    replica = layer._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("trained", ["weights", "checkpointed weights", "a hook's vector"])
def test_gradients_are_the_models_own(device, ids, trained):
    gradients = []
    for model in twins("qwen3", device):
        model.train()
        leaves = list(model.parameters())
        if trained == "checkpointed weights":
            model.gradient_checkpointing_enable()
        elif trained == "a hook's vector":
            leaves = [torch.ones(32, device=device, requires_grad=True)]
            layer = model.requires_grad_(False).model.layers[0]
            layer.register_forward_hook(lambda _, args, out, vector=leaves[0]: out + vector)
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append([leaf.grad for leaf in leaves])
    assert_near(*gradients)


def test_a_frozen_model_needs_no_no_grad(device, ids):
    model, eager = (each.requires_grad_(False) for each in twins("llama", device))
    with torch.enable_grad():
        assert compare(model, eager, ids)["append_attention"] == 2


def test_autocast_and_tracing_run_the_models_own_code(device, ids):
    model, eager = twins("llama", device)
    with torch.autocast(device.type, torch.bfloat16):
        assert not compare(model, eager, ids)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_near(compiled(ids, use_cache=False).logits, eager(ids).logits)
    exported = torch.export.export(model.model, (ids,), {"use_cache": False}).module()
    assert_near(exported(ids, use_cache=False)[0], eager.model(ids)[0])


def test_gemma_3_with_and_without_images(device, ids):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config={**COMMON, **SIZES["gemma3_text"]},
        vision_config={**vision, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=2,
        attn_implementation="eager",
    )
    eager = randomised(lambda: Gemma3ForConditionalGeneration(config), device)
    nn.init.normal_(eager.model.multi_modal_projector.mm_input_projection_weight)
    model = accelerate(copy.deepcopy(eager))
    with work() as seen:
        found = model(ids, **over(StaticCache(config, 16))).logits
    assert_near(found, eager(ids).logits)
    assert seen.calls["append_attention"] == 2

    ids[:, 1:5] = 2
    images = {"pixel_values": torch.randn(2, 3, 8, 8).to(device), "token_type_ids": (ids == 2) * 1}
    assert compare(model, eager, ids, **images)["attention"] == 2
    options = {**images, "max_new_tokens": 6, "suppress_tokens": [2]}
    assert model.generate(ids, **options).equal(eager.generate(ids, **options))
