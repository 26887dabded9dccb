"""Checkpoints of 4-bit and 8-bit weights, each against its dequantised twin in transformers."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import checkpoints
import mxfp4_gpt_oss
import pytest
import quantizers
import torch
from checkpoints import errors, prompts
from cpu_platform import stand_ins
from engines import engine
from huggingface_hub import snapshot_download
from quantizers import scheme, weight_only
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.offloader import UVAOffloader

from tilewright.integrations import _inquiry
from tilewright.integrations.vllm_plugin import _loading, _schemes
from tilewright.integrations.vllm_plugin._versions import RELEASE

PROMPTS = prompts([3, 70])
TWO_RANKS = {"tensor_parallel_size": 2}
HALF = {"dtype": "float16"}
# Of the median error in log-probs of about -3.
BOUNDS = {"float16": 0.01, "bfloat16": 0.08}
# The first layer has a plain MLP, and the second has experts.
BOTH_KINDS = {"mlp_only_layers": [0], "num_experts": 4}
# The wait for an engine to start would count as a hang.
UNWATCHED = pytest.mark.parametrize("ledger", [None], ids=["unwatched"])
ONLY_OLD = pytest.mark.skipif(RELEASE != "0.26", reason="only 0.26 loads activation order")


def check(running, twin, dtype="float16"):
    """Returns the kernels that ran. The median, because rounding may change a token's experts."""
    assert errors(twin, running.generate(PROMPTS)).median() < BOUNDS[dtype]
    return running.kernels()


def check_weights(running, twin):
    """Linear layers give the twin's weights of the identity, and each expert gives its outputs."""
    (model,) = running.llm.apply_model(lambda model: model)
    merged = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    layers = [each for each in model.named_modules() if isinstance(each[1], LinearBase)]
    assert layers
    for name, layer in layers:
        block, _, last = name.rpartition(".")
        parts = (twin.get_parameter(f"{block}.{part}.weight") for part in merged.get(last, [last]))
        wanted = torch.cat(list(parts))
        found = layer.quant_method.apply(layer, torch.eye(wanted.shape[1], dtype=torch.float16))
        # compressed-tensors rounds NVFP4's values to bf16.
        torch.testing.assert_close(found.T.float(), wanted, rtol=2**-7, atol=1e-6, msg=name)

    for name, runner in model.named_modules():
        if layer := getattr(runner, "routed_experts", None):
            ids, weights = torch.arange(4)[:, None], torch.ones(4, 1)
            x = torch.randn(4, twin.config.hidden_size).half()
            found = layer.quant_method.apply(layer, x, weights, ids)
            wanted = twin.get_submodule(name)(x.float(), ids, weights)
            assert ((found - wanted).norm(dim=1) < 0.01 * wanted.norm(dim=1)).all(), name


def counts(line):
    """What the log's line says runs on our kernels."""
    ours = line.partition(" runs ")[2].partition(";")[0]
    return {kind: int(count) for kind, count in re.findall(r"(\w[^,]*) x(\d+)", ours)}


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to the storages into which vLLM has loaded packed codes."""
    found, adopt = [], _loading._adopt

    def note_and_adopt(model, config):
        for name, x in model.named_parameters():
            if name.endswith(("qweight", "weight_packed")):
                found.append(weakref.ref(x.untyped_storage()))
        adopt(model, config)

    monkeypatch.setattr(_loading, "_adopt", note_and_adopt)
    return found


def check_memory(running, loaded):
    """Nothing holds the checkpoint's codes, and the model is no larger than its file."""
    assert loaded and not any(storage() for storage in loaded)
    (model,) = running.llm.apply_model(lambda model: model)
    held = sum(x.nbytes for name, x in model.named_parameters() if "layers" in name)
    tensors = load_file(running.folder / "model.safetensors")
    assert held <= 1.05 * sum(x.nbytes for name, x in tensors.items() if "layers" in name)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Every scheme of compressed-tensors that we take. Layers 0 and 1 have no experts."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"num_hidden_layers": 7, "mlp_only_layers": [0, 1], "num_experts": 4}
    checkpoints.save("qwen3_moe", folder, initializer_range=0.04, **sizes)

    def of(pattern):
        return rf"re:.*layers\.{pattern}.*_proj$"

    channel = {"strategy": "channel", "group_size": None}
    schemes = [
        weight_only(scheme("FP8", of("0.self_attn"))),  # By tensor, so three scales in q, k and v.
        weight_only(scheme("FP8_DYNAMIC", of("0.mlp"))),  # By channel.
        weight_only(scheme("FP8_BLOCK", of("1.mlp"))),
        scheme("NVFP4", of("1.self_attn")),
        scheme("W4A16", of("2")),
        scheme("W4A16_ASYM", of("3"), group_size=32),
        scheme("MXFP4A16", of("4")),
        scheme("NVFP4A16", of("5")),
        scheme("W8A16", of("6"), **channel),
    ]
    return folder, quantizers.compressed_tensors(folder, schemes)


MIXED_LINEAR = {"weight-only fp8": 6, "nvfp4": 4, "int4": 4, "mxfp4": 2, "weight-only int8": 2}
MIXED_EXPERTS = {"int4": 2, "mxfp4": 1, "nvfp4": 1, "weight-only int8": 1}


def test_compressed_tensors_schemes_run_in_fused_layers(mixed, loaded):
    folder, twin = mixed
    with engine(folder, **HALF) as running:
        check(running, twin)
        running.generate([[5]], steps=1)
        assert running.kernels() == Counter(
            {f"gemm:{form}": MIXED_LINEAR[form] for form in ("int4", "mxfp4", "nvfp4")},
            **{f"routed_moe:{form}": MIXED_EXPERTS[form] for form in ("int4", "mxfp4", "nvfp4")},
            gemm=8 + 5 + 1,  # 8-bit weights, the routers and the head.
            routed_moe=1,
            append_attention=7,
            rms_norm=1,
        )
        check_weights(running, twin)
        check_memory(running, loaded)
    (line,) = running.log
    assert "vLLM keeps" not in line
    assert {f"{form} linear": n for form, n in MIXED_LINEAR.items()}.items() <= counts(line).items()
    assert {f"{x} experts": n for x, n in MIXED_EXPERTS.items()}.items() <= counts(line).items()


def test_compressed_tensors_schemes_in_shards(mixed):
    folder, twin = mixed
    with engine(folder, **HALF, **TWO_RANKS) as running:
        assert {"gemm:int4", "routed_moe:nvfp4"} <= set(check(running, twin))


def test_compressed_tensors_schemes_compile(mixed):
    folder, twin = mixed
    with engine(
        folder, **HALF, enforce_eager=False, compilation_config={"backend": "eager"}
    ) as running:
        assert {"gemm:int4", "routed_moe:nvfp4"} <= set(check(running, twin))


@pytest.mark.parametrize(
    ("quantize", "settings", "sizes", "form"),
    [
        (quantizers.gptq, {"v2": True}, {}, "int4"),
        (quantizers.awq, {}, {}, "int4"),
        # Marlin does not take this size, so vLLM loads the experts in another layout.
        (quantizers.awq, {"group": 32}, {"hidden_size": 192}, "int4"),
        (quantizers.gptq, {"group": 32}, {"hidden_size": 192}, "int4"),
        (quantizers.modelopt, {}, {}, "nvfp4"),
    ],
    ids=["gptq", "awq", "awq without marlin", "gptq without marlin", "modelopt"],
)
def test_other_writers(quantize, settings, sizes, form, tmp_path):
    checkpoints.save("qwen3_moe", tmp_path, **BOTH_KINDS, **sizes)
    twin = quantize(tmp_path, **settings)
    with engine(tmp_path, **HALF) as running:
        assert {f"gemm:{form}", f"routed_moe:{form}"} <= set(check(running, twin))
        check_weights(running, twin)
    assert "vLLM keeps" not in running.log[0]


@pytest.mark.parametrize(
    ("quantize", "settings", "options", "kernel"),
    [
        (quantizers.gptq, {"group": -1}, {}, "routed_moe:int4"),
        (quantizers.awq, {}, {}, "routed_moe:int4"),
        (quantizers.modelopt, {}, {}, "routed_moe:nvfp4"),
        (quantizers.modelopt, {}, {"enable_expert_parallel": True}, "moe:nvfp4"),
    ],
    ids=["gptq", "awq", "modelopt", "modelopt's experts"],
)
def test_other_writers_in_shards(quantize, settings, options, kernel, tmp_path):
    checkpoints.save("qwen3_moe", tmp_path, **BOTH_KINDS)
    twin = quantize(tmp_path, **settings)
    with engine(tmp_path, **HALF, **TWO_RANKS, **options) as running:
        assert kernel in check(running, twin)


def test_experts_that_vllm_has_padded_in_a_fused_layer(tmp_path):
    """0.36 gives each expert 128 hidden values."""
    checkpoints.save("qwen3_moe", tmp_path, **BOTH_KINDS, moe_intermediate_size=96)
    twin = quantizers.compressed_tensors(tmp_path, [scheme("MXFP4A16")])
    with engine(tmp_path, **HALF) as running:
        assert "routed_moe:mxfp4" in check(running, twin)
    assert "vLLM keeps" not in running.log[0]


def test_fp8_weights_under_marlin_keep_their_inputs(tmp_path, monkeypatch):
    """That is vLLM's choice before sm_89."""
    checkpoints.save("qwen3", tmp_path)
    twin = checkpoints.quantize(tmp_path, "block")
    stand_ins.install()
    marlin = type("MarlinKernel", (), {"input_quant_key": lambda _: None})
    monkeypatch.setattr(stand_ins.fp8, "init_fp8_linear_kernel", lambda **_: marlin())
    with engine(tmp_path, **HALF) as running:
        assert "quantize" not in check(running, twin)
    assert counts(running.log[0])["weight-only fp8 linear"] == 8


@pytest.mark.parametrize("writer", ["gptq", pytest.param("compressed-tensors", marks=ONLY_OLD)])
def test_activation_order(writer, tmp_path):
    checkpoints.save("qwen3_moe", tmp_path, **BOTH_KINDS)
    if writer == "gptq":
        twin = quantizers.gptq(tmp_path, act_order=True)
    else:
        twin = quantizers.compressed_tensors(tmp_path, [scheme("W4A16_ASYM", actorder="group")])
    if RELEASE == "0.36":  # It stops before it loads an attention backend.
        with pytest.raises(ValueError, match="no longer supported"), engine(tmp_path, **HALF):
            pass
        return
    with engine(tmp_path, **HALF) as running:
        assert {"gemm:int4", "routed_moe:int4"} <= set(check(running, twin))
        check_weights(running, twin)


@pytest.mark.parametrize("options", [{}, TWO_RANKS], ids=["one rank", "two ranks"])
def test_gpt_oss(options, tmp_path):
    """vLLM pads both sizes for its kernel, and the ranks get two groups and one."""
    checkpoints.save("gpt_oss", tmp_path, hidden_size=160, intermediate_size=96)
    twin = mxfp4_gpt_oss.quantize(tmp_path)
    with engine(tmp_path, dtype="bfloat16", **options) as running:
        assert "moe:mxfp4" in check(running, twin, "bfloat16")


def test_mla_reads_a_narrow_projection_of_its_latents(tmp_path):
    checkpoints.save("deepseek_v3", tmp_path)
    schemes = [
        scheme("W8A16", r"re:.*layers\.0.*_proj", strategy="channel", group_size=None),
        scheme("W4A16", r"re:.*layers\.1.*_proj", group_size=32),
    ]
    twin = quantizers.compressed_tensors(tmp_path, schemes)
    with engine(tmp_path, **HALF) as running:
        assert {"gemm:int4", "moe:int4", "varlen_attention"} <= set(check(running, twin))
    assert "weight-only int8 linear x6, int4 linear x6" in running.log[0]


def check_on_gpu(folder, twin, bound=BOUNDS["bfloat16"]):
    """Returns the log's line. The engine has its own process, with vLLM's real platform."""
    (folder / "prompts.json").write_text(json.dumps(PROMPTS))
    command = [sys.executable, Path(__file__).with_name("on_gpu.py"), folder]
    variables = os.environ | {"VLLM_PLUGINS": "none", "VLLM_CACHE_ROOT": str(folder / "cache")}
    ran = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=400, check=False
    )
    lines = (ran.stdout + ran.stderr).splitlines()
    assert ran.returncode == 0, "\n".join(lines[-60:])
    answers = pickle.loads((folder / "answers.pickle").read_bytes())
    assert errors(twin, answers).median() < bound
    return next(line for line in lines if " runs attention" in line)


@pytest.mark.gpu
@UNWATCHED
def test_an_int4_llama_on_a_gpu(tmp_path):
    checkpoints.save("llama", tmp_path)
    line = check_on_gpu(tmp_path, quantizers.compressed_tensors(tmp_path, [scheme("W4A16")]))
    assert {"fused layer": 2, "int4 linear": 8}.items() <= counts(line).items()


@pytest.mark.gpu
@UNWATCHED
def test_compressed_tensors_schemes_on_a_gpu(mixed):
    assert "vLLM keeps" not in check_on_gpu(*mixed)


@pytest.mark.gpu
@UNWATCHED
def test_gpt_oss_on_a_gpu(tmp_path):
    checkpoints.save("gpt_oss", tmp_path, hidden_size=160, intermediate_size=96)
    assert counts(check_on_gpu(tmp_path, mxfp4_gpt_oss.quantize(tmp_path)))["mxfp4 experts"] == 2


def load_only(folder, monkeypatch, **options):
    """Stops where vLLM's own kernels, which need a GPU, would be given their layers.

    Returns the log's line, and the quantised layers that the plugin has changed in any way.
    """
    lines, changed, adopt = [], [], _loading._adopt

    def state(layer):
        bits = (
            (name, x.flatten().view(torch.uint8).numpy().tobytes())
            for name, x in layer.named_parameters(recurse=False)
        )
        return list(bits), {name: id(value) for name, value in vars(layer).items()}

    def adopt_and_stop(model, config):
        methods = ((each, getattr(each[1], "quant_method", None)) for each in model.named_modules())
        layers = dict(each for each, x in methods if x and "Unquantized" not in type(x).__name__)
        before = {name: state(layer) for name, layer in layers.items()}
        adopt(model, config)
        changed.extend(name for name, layer in layers.items() if state(layer) != before[name])
        raise InterruptedError

    monkeypatch.setattr(_loading, "_adopt", adopt_and_stop)
    monkeypatch.setattr(_loading.logger, "info", lambda text, *values: lines.append(text % values))
    with pytest.raises(InterruptedError), engine(folder, **HALF | options):
        pass
    return *lines, changed


def test_a_device_without_kernels_keeps_vllms(mixed, monkeypatch):
    asked = []
    monkeypatch.setattr(_inquiry, "get_operators", lambda arguments: asked.append(arguments) or [])
    line, changed = load_only(mixed[0], monkeypatch)
    assert changed == []
    for kind, forms in (("linear", MIXED_LINEAR), ("experts", MIXED_EXPERTS)):
        for form, count in forms.items():
            assert f"{kind} x{count} (no {form} kernel for float16 on cpu)" in line
    assert "unfused layer x7 (other linear kernels)" in line
    assert (4, 512, 256) in [tuple(x.w_gate_up.shape) for x in asked if hasattr(x, "w_gate_up")]


@ONLY_OLD
def test_activation_order_in_a_shard_of_the_inputs_keeps_vllms_kernel(tmp_path, monkeypatch):
    """A rank has uneven parts of all groups. Here they are made uneven in the checkpoint."""
    checkpoints.save("qwen3", tmp_path, num_hidden_layers=1)
    quantizers.gptq(tmp_path, act_order=True)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.g_idx"][:8] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    line, changed = load_only(tmp_path, monkeypatch)
    assert "linear x1 (activation order in a shard of the inputs)" in line
    assert len(changed) == 3


def test_offloaded_weights_keep_vllms_kernels(mixed, monkeypatch):
    monkeypatch.setattr(_schemes, "get_offloader", lambda: UVAOffloader(1 << 30))
    line, changed = load_only(mixed[0], monkeypatch)
    assert changed == []
    assert "linear x18 (offloaded weights)" in line


def test_schemes_that_we_do_not_know_keep_vllms_kernels(tmp_path, monkeypatch):
    checkpoints.save("qwen3_moe", tmp_path, **BOTH_KINDS)
    unknown = {
        "0.self_attn.[qkv]": scheme("W8A16", strategy="group", group_size=128),
        "0.self_attn.o": scheme("W8A16", strategy="channel", group_size=None, symmetric=False),
        "0.mlp.(gate|up)": scheme("W4A16", num_bits=2),
        "0.mlp.down": scheme("W4A16", group_size=16),
        "1.self_attn.[qkv]": weight_only(scheme("FP8_BLOCK", block_structure=[64, 64])),
        "1.self_attn.o": scheme("W4A16"),
        "1.mlp": scheme("W8A16", strategy="group", group_size=128),
    }
    for pattern, each in unknown.items():
        each.targets = [rf"re:.*layers\.{pattern}.*_proj$"]
    quantizers.compressed_tensors(tmp_path, unknown.values())
    line, changed = load_only(tmp_path, monkeypatch)
    assert changed == ["model.layers.1.self_attn.o_proj"]
    reasons = ("int8 in groups", "int8 with zero points", "int2", "fp8 blocks of [64, 64]")
    assert all(f"linear x1 ({reason})" in line for reason in reasons)
    assert "a group of int4 must hold" in line
    assert "experts x1 (int8 in groups)" in line


def test_a_layer_with_a_rotation_keeps_vllms_kernel(tmp_path, monkeypatch):
    """Its scheme is one that we know, but its weights are those for a rotated input."""
    checkpoints.save("qwen3", tmp_path, num_hidden_layers=1)
    quantizers.compressed_tensors(tmp_path, [scheme("W4A16")])
    config = json.loads((tmp_path / "config.json").read_text())
    rotation = {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj"], "location": "input"}]}
    config["quantization_config"]["transform_config"] = {"config_groups": {"r": rotation}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    line, changed = load_only(tmp_path, monkeypatch)
    assert "linear x1 (CompressedTensorsLinearTransformMethod)" in line
    assert len(changed) == 3


def test_smollm2_picks_its_twins_tokens(tmp_path):
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    # 64 is the largest group that divides its hidden size of 576.
    twin = quantizers.compressed_tensors(tmp_path, [scheme("W4A16_ASYM", group_size=64)])
    tokenizer, steps = AutoTokenizer.from_pretrained(source), 16
    chats = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )
        for text in ("What is the capital of France?", "Why is the sky blue?")
    ]
    with engine(tmp_path) as running:
        answers = running.generate([chat.input_ids for chat in chats], steps)
        calls = running.kernels()
    for answer in answers:
        prompt, tokens = list(answer.prompt_token_ids), list(answer.outputs[0].token_ids)
        logits = twin(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert logits.argmax(-1).tolist() == tokens
    assert "Paris" in tokenizer.decode(answers[0].outputs[0].token_ids)
    heads = calls["rms_norm"]
    assert heads >= steps
    layers = calls["append_attention"]
    assert calls == {
        "gemm:int4": 4 * layers,
        "append_attention": layers,
        "gemm": heads,
        "rms_norm": heads,
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "scales"), [("qwen3_moe", "block"), ("llama", "channel")])
@UNWATCHED
def test_fp8_on_a_gpu(family, scales, tmp_path):
    """Its prefill rounds the inputs, and its decode steps widen the weights."""
    checkpoints.save(family, tmp_path)
    line = check_on_gpu(
        tmp_path, checkpoints.quantize(tmp_path, scales), 2 * torch.finfo(torch.float8_e4m3fn).eps
    )
    assert counts(line)["fused layer"] == 2
