"""Whole engines against transformers, with chunked prefill and prefix caching throughout."""

import checkpoints
import pytest
from checkpoints import errors, prompts
from engines import engine
from vllm.lora.request import LoRARequest

PROMPTS = prompts([3, 20, 70], shared=33)
EXACT = 2e-4  # In fp32, on log-probs of about -3.
DENSE_LAYER = ["gemm", "append_attention", "gemm", "gemm", "gemm"]
EXPERT_LAYER = ["gemm", "append_attention", "gemm", "gemm", "routed_moe"]
HEAD = ["rms_norm", "gemm"]


def check(running, model, bound=EXACT, **more):
    """The second pass finds its prompts in the cache."""
    for _ in range(2):
        answers = running.generate(PROMPTS, **more)
        assert errors(model, answers).max() < bound
    assert all(answer.num_cached_tokens >= 32 for answer in answers)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_a_layer_is_five_calls(family, tmp_path):
    model = checkpoints.save(family, tmp_path)
    with engine(tmp_path) as running:
        check(running, model)
        running.generate([[5]], steps=3)
        layer = EXPERT_LAYER if family == "qwen3_moe" else DENSE_LAYER
        assert running.calls() == [(layer * 2 + HEAD) * 3]
        (line,) = running.log
        assert "fused layer x2" in line
        assert "vLLM keeps" not in line


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("gemma2", {"rms_norm", "rope"}),  # A window and a soft cap.
        ("gpt_oss", {"rms_norm", "rope", "route", "moe"}),  # Sinks, and experts with biases.
        ("bloom", set()),  # ALiBi.
        ("deepseek_v3", {"rms_norm", "rope", "route", "moe", "varlen_attention"}),  # MLA.
    ],
)
def test_other_models_get_each_kernel_that_applies(family, kernels, tmp_path):
    model = checkpoints.save(family, tmp_path)
    with engine(tmp_path) as running:
        check(running, model)
        assert set(running.kernels()) == {"gemm", "write_kv_cache", "paged_attention"} | kernels


@pytest.mark.parametrize(
    ("family", "scales"), [("qwen3_moe", "block"), ("llama", "channel"), ("qwen3", "tensor")]
)
def test_fp8_checkpoints(family, scales, tmp_path):
    checkpoints.save(family, tmp_path)
    model = checkpoints.quantize(tmp_path, scales)
    with engine(tmp_path, dtype="bfloat16") as running:
        found = errors(model, running.generate(PROMPTS))
        print("ERR", found.mean(), found.max())
        assert found.median() < 0.3
        assert {"quantize", "append_attention"} <= set(running.kernels())
        assert "vLLM keeps" not in running.log[0]


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_fp8_cache(family, tmp_path):
    model = checkpoints.save(family, tmp_path)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8") as running:
        found = errors(model, running.generate(PROMPTS))
        print("ERR", found.mean(), found.max())
        assert found.mean() < 0.15


def test_lora_keeps_vllms_layers_around_our_kernels(tmp_path):
    model = checkpoints.save("qwen3", tmp_path)
    checkpoints.save_adapter(model, tmp_path / "adapter")
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with engine(tmp_path, dtype="bfloat16", enable_lora=True, max_lora_rank=8) as running:
        found = errors(model, running.generate(PROMPTS, lora_request=adapter))
        print("ERR", found.mean(), found.max(), errors(model, running.generate(PROMPTS)).mean())
        assert found.mean() < 0.05
        assert {"gemm", "paged_attention"} <= set(running.kernels())
        assert "unfused layer x2 (LoRA)" in running.log[0]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2"])
def test_compiled(family, tmp_path):
    model = checkpoints.save(family, tmp_path)
    for _ in range(2):
        with engine(tmp_path, enforce_eager=False) as running:
            check(running, model)
