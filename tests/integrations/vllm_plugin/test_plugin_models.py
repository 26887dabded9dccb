"""Whole engines against transformers, with chunked prefill and prefix caching throughout."""

import checkpoints
import pytest
import torch
from checkpoints import VOCABULARY, errors, prompts
from engines import engine
from vllm.compilation import backends
from vllm.lora.request import LoRARequest

import tilewright as tw
from tilewright.integrations.vllm_plugin import _attention

PROMPTS = prompts([3, 20, 70], shared=33)
EXACT = 2e-4  # In fp32, on log-probs of about -3.
E4M3, BF16 = 2**-3, 2**-7  # Their epsilons. Logits have a deviation of 1.3.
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


def test_a_prefills_router_and_experts_share_a_norm(tmp_path):
    model = checkpoints.save("qwen3_moe", tmp_path)
    with engine(tmp_path, max_num_batched_tokens=256) as running:
        assert errors(model, running.generate(PROMPTS, steps=1)).max() < EXACT
        layer = ["gemm", "append_attention", "gemm", "rms_norm", "gemm", "routed_moe"]
        assert running.calls() == [layer * 2 + HEAD]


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
    ("family", "scales"),
    [("qwen3_moe", "block"), ("mistral", "block"), ("llama", "channel"), ("qwen3", "tensor")],
)
def test_fp8_checkpoints(family, scales, tmp_path):
    checkpoints.save(family, tmp_path)
    model = checkpoints.quantize(tmp_path, scales)
    with engine(tmp_path, dtype="bfloat16") as running:
        found = errors(model, running.generate(PROMPTS))
        assert found.median() < 2 * E4M3  # A rounded input may change a token's experts.
        kernels = set(running.kernels())
        assert {"quantize", "append_attention"} <= kernels
        assert ("gemm_quantize" in kernels) == ((family, scales) == ("mistral", "block"))
        assert "vLLM keeps" not in running.log[0]


def test_fp8_checkpoint_with_mla(tmp_path):
    checkpoints.save("deepseek_v3", tmp_path)
    model = checkpoints.quantize(tmp_path, "block")
    with engine(tmp_path, dtype="bfloat16") as running:
        assert errors(model, running.generate(PROMPTS)).median() < E4M3
        assert {"quantize", "moe", "varlen_attention"} <= set(running.kernels())


@pytest.mark.parametrize(("family", "cache"), [("qwen3", "fp8"), ("gemma2", "fp8_e5m2")])
def test_fp8_cache(family, cache, tmp_path):
    model = checkpoints.save(family, tmp_path)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype=cache) as running:
        found = errors(model, running.generate(PROMPTS))
        assert found.mean() < 2 * E4M3


def test_mla_decodes_over_an_fp8_cache(tmp_path):
    """Prompts come whole, as on a CPU vLLM cannot gather a chunk's context from such a cache."""
    model = checkpoints.save("deepseek_v3", tmp_path)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8") as running:
        assert errors(model, running.generate(prompts([3, 20], shared=0))).median() < 2 * E4M3
        assert "paged_attention" in running.kernels()


def test_vllms_own_layers_round_their_queries_where_that_is_faster(tmp_path, monkeypatch):
    seen, attend = set(), tw.paged_attention

    def attend_and_note(q, *arguments, **options):
        seen.add((q.dtype, torch.is_tensor(options.get("q_scale"))))
        return attend(q, *arguments, **options)

    monkeypatch.setattr(_attention, "_multiplies_float8", lambda: True)
    monkeypatch.setattr(tw, "paged_attention", attend_and_note)
    model = checkpoints.save("gemma2", tmp_path)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8") as running:
        assert errors(model, running.generate(PROMPTS)).mean() < 2 * E4M3
    assert seen == {(torch.float8_e4m3fn, True)}


def test_lora_keeps_vllms_layers_around_our_kernels(tmp_path):
    model = checkpoints.save("qwen3", tmp_path)
    checkpoints.save_adapter(model, tmp_path / "adapter")
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with engine(tmp_path, dtype="bfloat16", enable_lora=True, max_lora_rank=8) as running:
        found = errors(model, running.generate(PROMPTS, lora_request=adapter))
        assert found.mean() < 8 * BF16
        assert {"gemm", "paged_attention"} <= set(running.kernels())
        assert "unfused layer x2 (LoRA)" in running.log[0]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compiled_graphs_hold_only_our_calls_and_end_at_attention(family, tmp_path, monkeypatch):
    model = checkpoints.save(family, tmp_path)
    pieces, split_graph = [], backends.split_graph

    def split_and_note(*arguments):
        whole, parts = split_graph(*arguments)
        pieces.extend((part.is_splitting_graph, computations(part.graph)) for part in parts)
        return whole, parts

    monkeypatch.setattr(backends, "split_graph", split_and_note)
    with engine(tmp_path, enforce_eager=False, compilation_config={"backend": "eager"}) as running:
        check(running, model)
    second_half = ["routed_experts"] if family == "qwen3_moe" else ["linear", "linear"]
    assert pieces[1:] == [
        (True, ["append_attention"]),
        (False, ["linear", *second_half, "linear"]),
        (True, ["append_attention"]),
        (False, ["linear", *second_half, "rms_norm"]),
    ]


def computations(module):
    """The names of a graph's calls, but for those that launch nothing."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call_"))
    names = (getattr(call, "__name__", call).removesuffix(".default") for call in calls)
    return [name for name in names if name not in ("getitem", "new_empty", "size")]


def test_inductor_compiles_unfused_layers(tmp_path):
    model = checkpoints.save("gpt_oss", tmp_path)
    with engine(tmp_path, enforce_eager=False) as running:
        check(running, model)
        assert {"gemm", "rms_norm", "paged_attention", "route", "moe"} <= set(running.kernels())


def test_an_encoder(tmp_path):
    model = checkpoints.save("bert", tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCABULARY))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    options = {"max_num_batched_tokens": 256, "enable_prefix_caching": False}
    with engine(tmp_path, runner="pooling", skip_tokenizer_init=False, **options) as running:
        texts = [{"prompt_token_ids": tokens} for tokens in PROMPTS]
        answers = running.llm.embed(texts, use_tqdm=False)
        assert "varlen_attention" in running.kernels()
    for tokens, answer in zip(PROMPTS, answers, strict=True):
        first = model(torch.tensor([tokens])).last_hidden_state[0, 0]
        torch.testing.assert_close(torch.tensor(answer.outputs.embedding), first / first.norm())
