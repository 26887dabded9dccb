"""DeepSeek V3.2 and V4 in whole engines, against transformers. Prompts outgrow the top k."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import checkpoints
import pytest
import torch
from checkpoints import errors, prompts
from cpu_platform import counting
from cpu_platform.stand_ins import round_rows
from engines import engine
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, DeepseekV3Config
from vllm.compilation import backends
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import ModelRegistry, deepseek_v2

import tilewright as tw
from tilewright.integrations.vllm_plugin import _compressed, _loading
from tilewright.integrations.vllm_plugin._sparse_steps import SparseBuilder
from tilewright.integrations.vllm_plugin._versions import RELEASE

PROMPTS = prompts([3, 20, 70], shared=65)
PAGES = {"block_size": 64}
EXACT = 2e-4  # In fp32, on log-probs of about -3.
E4M3, BF16 = 2**-3, 2**-7  # Their epsilons.
KERNELS = {"write_sparse_cache", "index_top_k", "sparse_attention"}
V4 = {
    "dtype": "bfloat16",
    "kv_cache_dtype": "fp8",
    "block_size": 256,
    "max_model_len": 512,
    "kv_cache_memory_bytes": 1 << 26,
}
# The wait for an engine to start would count as a hang.
UNWATCHED = pytest.mark.parametrize("ledger", [None], ids=["unwatched"])


@pytest.fixture(autouse=True)
def transformers_own_configs(monkeypatch):
    """An engine of 0.26 puts V3's class in the place of V3.2's, and renames it."""
    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")


class RoundedScores(torch.overrides.TorchFunctionMode):
    """Rounds the operands of an indexer's first product to e4m3, as an engine does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and args[0].shape[-1] == args[1].shape[-2] == 128:
            q, k = (
                codes.float() * scale for codes, scale in map(round_rows, (args[0], args[1].mT))
            )
            args = q, k.mT
        return function(*args, **(kwargs or {}))


def with_rounded_indexers(model):
    """Or some picks would differ, and a random model hangs on each of them."""
    for name, module in model.named_modules():
        if name.endswith(".indexer"):

            def forward(*arguments, exact=module.forward, **keywords):
                with RoundedScores():
                    return exact(*arguments, **keywords)

            module.forward = forward
    return model


def test_v32_compiled_with_chunks_and_cached_prefixes(tmp_path, monkeypatch):
    model = with_rounded_indexers(checkpoints.save("deepseek_v32", tmp_path))
    ends, split_graph = [], backends.split_graph

    def split_and_note(*arguments):
        whole, parts = split_graph(*arguments)
        ends.extend(str(part.graph.graph) for part in parts if part.is_splitting_graph)
        return whole, parts

    monkeypatch.setattr(backends, "split_graph", split_and_note)
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")  # Or 0.36 compiles nothing.
    compiled = {"enforce_eager": False, "compilation_config": {"backend": "eager"}}
    with engine(tmp_path, **PAGES, **compiled) as running:
        for _ in range(2):
            answers = running.generate(PROMPTS)
            assert errors(model, answers).max() < EXACT
        assert all(answer.num_cached_tokens >= 64 for answer in answers)
        assert set(running.kernels()) == KERNELS | {"gemm", "rms_norm", "route", "moe"}
        assert "runs sparse attention x2, indexer x2, norm" in running.log[0]
    assert sum("tilewright_vllm.index_top_k" in graph for graph in ends) == 2


def test_v32_with_fp8_weights_and_cache(tmp_path):
    checkpoints.save("deepseek_v32", tmp_path)
    model = with_rounded_indexers(checkpoints.quantize(tmp_path, "block"))
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8", **PAGES) as running:
        found = errors(model, running.generate(PROMPTS))
        assert found.median() < E4M3
        assert KERNELS | {"quantize"} <= set(running.kernels())
        (cache,) = running.llm.apply_model(
            lambda x: x.model.layers[0].self_attn.mla_attn.mla_attn.kv_cache
        )
        assert (cache.dtype, cache.shape[1:]) == (torch.uint8, (64, 656))


def test_v32_on_two_ranks(tmp_path):
    model = with_rounded_indexers(checkpoints.save("deepseek_v32", tmp_path))
    with engine(tmp_path, tensor_parallel_size=2, **PAGES) as running:
        assert errors(model, running.generate(PROMPTS)).max() < EXACT
        assert [set(rank) >= KERNELS for rank in running.calls()] == [True, True]


def test_a_graphs_padding_sees_and_stores_no_key():
    """Three real tokens, of a cache with a key for every four. The last request is padding too."""
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8),
        model_config=SimpleNamespace(hf_text_config=SimpleNamespace(index_topk=2)),
        speculative_config=None,
    )
    spec = SimpleNamespace(block_size=256, compress_ratio=4, tokens_per_state=4)
    given = SimpleNamespace(
        causal=True,
        num_actual_tokens=5,
        num_reqs=3,
        max_seq_len=12,
        query_start_loc=torch.tensor([0, 1, 3, 3], dtype=torch.int32),
        seq_lens=torch.tensor([12, 4, 0], dtype=torch.int32),
        block_table_tensor=torch.tensor([[2], [1], [-1]], dtype=torch.int32),
        slot_mapping=torch.tensor([523, 258, 259, -1, -1]),
    )
    builder = SparseBuilder(spec, [], config, "cpu")
    step, again = builder.build(0, given), builder.build(0, given)
    assert step.requests.tolist() == [0, 1, 1, 2, 2]
    assert (step.visible.tolist(), step.picked.tolist()) == ([3, 0, 1, 0, 0], [2, 0, 1, 0, 0])
    assert step.slot_mapping.tolist() == [130, -1, 64, -1, -1]
    for name in ("requests", "visible", "picked", "slot_mapping"):
        assert getattr(step, name).data_ptr() == getattr(again, name).data_ptr()


def test_start_up_stops_at_an_indexer_that_we_do_not_know(tmp_path, monkeypatch):
    checkpoints.save("deepseek_v32", tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(deepseek_v2, "Indexer", type("Pooling", (deepseek_v2.Indexer,), {}))
    with pytest.raises(ValueError, match="indexer of class Pooling"), engine(tmp_path, **PAGES):
        pass


@pytest.fixture
def surroundings(monkeypatch):
    if RELEASE == "0.26":
        pytest.skip("only 0.36 can build these layers on a CPU")
    from cpu_platform import deepseek

    deepseek.install(monkeypatch)
    counting.start()  # Before a test wraps one of the calls.


def test_v32_in_vllms_fused_layers(tmp_path, monkeypatch, surroundings):
    """0.36 chooses them on a GPU."""
    model = with_rounded_indexers(
        checkpoints.save("deepseek_v32", tmp_path, first_k_dense_replace=2)
    )
    name = "DeepseekV32ForCausalLM"
    monkeypatch.setitem(ModelRegistry.models, name, ModelRegistry.models[name])  # To undo this:
    ModelRegistry.register_model(name, f"vllm.models.deepseek_v32.nvidia.model:{name}")
    with engine(tmp_path, **PAGES) as running:
        assert errors(model, running.generate(PROMPTS)).max() < EXACT
        assert set(running.kernels()) == KERNELS
    assert "runs sparse attention x2, indexer x2; vLLM keeps all else" in running.log[0]


def save_v4(folder):
    """With no routed experts, as vLLM has none that run here."""
    model = checkpoints.save("deepseek_v4", folder, routed_scaling_factor=0.0)
    path = folder / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        published = name.removeprefix("model.").replace("embed_tokens", "embed")
        published = published.replace("hc_head.hc", "hc_head").replace("attn.norm", "attn.kv_norm")
        if ".experts." not in name:
            tensors[published] = tensor.clone()
    save_file(tensors, path, {"format": "pt"})
    return with_rounded_indexers(model)


def listed(slots, lengths=None):
    ends = [None] * len(slots) if lengths is None else lengths.tolist()
    return [
        sorted(row[:end][row[:end] >= 0].tolist()) for row, end in zip(slots, ends, strict=True)
    ]


def test_v4_in_all_three_kinds_of_layer(tmp_path, monkeypatch, surroundings):
    """In each call, vLLM's own layer also says which slots it would attend to."""
    model, attend, theirs = save_v4(tmp_path), _compressed._attend, []

    def note_theirs(out, q, cache, window, page, extra_cache, extra, *_):
        theirs.append((listed(window), listed(extra)))

    def attend_both_ways(layer, *arguments):
        if steps := get_forward_context().attn_metadata:
            step = steps[layer.swa_cache_layer.prefix]
            step.token_to_req_indices = torch.repeat_interleave(step.query_start_loc.diff())
            type(layer).forward_mqa(layer, *arguments)
        attend(layer, *arguments)

    def compare(q, cache, window, call=tw.sparse_attention, **more):
        extra = listed(more.get("extra_indices", window[:, :0]), more.get("extra_lengths"))
        assert (listed(window), extra) == theirs.pop()
        return call(q, cache, window, **more)

    monkeypatch.setattr(torch.ops._C, "flash_mla_with_kvcache_cpu", note_theirs, raising=False)
    monkeypatch.setattr(_compressed, "_attend", attend_both_ways)
    monkeypatch.setattr(tw, "sparse_attention", compare)
    with engine(tmp_path, **V4) as running:
        for _ in range(2):
            answers = running.generate(prompts([3, 125, 300]))
            assert errors(model, answers).mean() < 4 * BF16
        assert answers[2].num_cached_tokens == 256
        assert not theirs
        assert set(running.kernels()) == KERNELS
    assert "runs sparse attention x3, indexer x1; vLLM keeps all else" in running.log[0]

    # Only the longest prompt has a choice of keys, and other picks would suit it far worse.
    right = errors(model, answers[2:]).mean()
    model.model.layers[1].self_attn.compressor.indexer.scorer.weights_proj.weight.neg_()
    assert errors(model, answers[2:]).mean() > 2 * right


@pytest.mark.parametrize("backend", ["CUSTOM", "TRITON_ATTN"])
def test_v4_is_left_alone_without_the_flag_or_with_a_cause(
    backend, tmp_path, monkeypatch, surroundings
):
    save_v4(tmp_path)
    _loading.install_hook()  # As in a process that has served another model.
    monkeypatch.setattr(
        _compressed, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=backend == "CUSTOM")
    )
    with engine(tmp_path, attention_backend=backend, **V4) as running:
        (model,) = running.llm.apply_model(lambda model: model)
    assert not any({"forward_mqa", "get_attn_backend"} & vars(x).keys() for x in model.modules())
    kept = "runs nothing; vLLM keeps sparse attention x3 (VLLM_BATCH_INVARIANT)"
    assert [kept in line for line in running.log] == [True] * (backend == "CUSTOM")


def start_on_gpu(script, folder, *arguments):
    """In a process of its own, with vLLM's real platform."""
    command = [sys.executable, Path(__file__).with_name(script), folder, *arguments]
    variables = os.environ | {"VLLM_PLUGINS": "none", "VLLM_CACHE_ROOT": str(folder / "cache")}
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, env=variables, stdout=log, stderr=log)


def finish(process, folder):
    try:
        process.wait(timeout=300)
    finally:
        process.kill()
    log = (folder / "log").read_text()
    assert process.returncode == 0, log[-6000:]
    return log


@pytest.mark.gpu
@UNWATCHED
def test_v32_on_a_gpu(tmp_path):
    """Ours is compiled and has CUDA graphs. Wrong picks give twice the error that is allowed."""
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    shared = {"kv_cache_dtype": "fp8", "max_model_len": 512, "max_num_batched_tokens": 256}
    flash = shared | {"attention_backend": "FLASHMLA_SPARSE", "enforce_eager": True}
    processes = []
    for folder, options in ((ours, shared), (stock, flash)):
        model = checkpoints.save("deepseek_v32", folder, index_topk=128, first_k_dense_replace=2)
        (folder / "prompts.json").write_text(json.dumps(prompts([150, 300, 400])))
        processes.append(start_on_gpu("on_gpu.py", folder, json.dumps(options)))
    try:
        assert "runs sparse attention x2, indexer x2" in finish(processes[0], ours)
        answers = pickle.loads((ours / "answers.pickle").read_bytes())
        assert errors(with_rounded_indexers(model), answers).median() < E4M3 / 2
        finish(processes[1], stock)
    finally:
        processes[1].kill()
    gaps = []
    for pair in zip(answers, pickle.loads((stock / "answers.pickle").read_bytes()), strict=True):
        for a, b in zip(*(each.outputs[0].logprobs for each in pair), strict=True):
            gaps.append(
                abs(max(x.logprob for x in a.values()) - max(x.logprob for x in b.values()))
            )
            if a.keys() != b.keys():  # From here on their texts differ.
                break
    assert torch.tensor(gaps).median() < E4M3 / 2


@pytest.mark.gpu
@pytest.mark.skipif(RELEASE != "0.26", reason="it builds layers and caches as 0.26 does")
@UNWATCHED
def test_v4s_layers_on_a_gpu(tmp_path):
    log = finish(start_on_gpu("v4_on_gpu.py", tmp_path), tmp_path)
    assert log.count("agrees with FlashMLA") == 3
