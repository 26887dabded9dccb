"""What the plugin does to a vLLM that has not asked for it, or asks for what it cannot do."""

import subprocess
import sys
from types import SimpleNamespace

import checkpoints
import pytest
import torch
from checkpoints import errors, prompts
from engines import engine
from vllm.v1.attention.backends import registry

from tilewright.integrations import vllm_plugin
from tilewright.integrations.vllm_plugin import _loading, _selection

CUSTOM = registry.AttentionBackendEnum.CUSTOM
ENTRY = """
import sys, time
from importlib.metadata import entry_points
(entry,) = entry_points(group="vllm.general_plugins", name="tilewright")
began = time.process_time()
register = entry.load()
spent = time.process_time() - began
assert "torch" not in sys.modules

from vllm.v1.attention.backends.registry import AttentionBackendEnum  # As vLLM has by then.
import vllm.v1.worker.worker_base
before, began = set(sys.modules), time.process_time()
register()
assert spent + time.process_time() - began < 0.05
assert set(sys.modules) == before
assert AttentionBackendEnum.CUSTOM.get_path().startswith("tilewright.")
assert "libtilewright" not in open("/proc/self/maps").read()
"""


def test_the_entry_point_only_leaves_a_name():
    subprocess.run([sys.executable, "-c", ENTRY], check=True)


def test_another_plugins_backend_stays(monkeypatch):
    monkeypatch.setitem(registry._ATTN_OVERRIDES, CUSTOM, "theirs.Backend")
    vllm_plugin.register()
    assert CUSTOM.get_path() == "theirs.Backend"


def test_a_model_with_other_attention_is_left_alone(tmp_path):
    """Even in a process that has served one with ours."""
    checkpoints.save("gemma2", tmp_path)
    with engine(tmp_path):
        pass
    with engine(tmp_path, attention_backend="TRITON_ATTN", load_format="dummy") as running:
        (model,) = running.llm.apply_model(lambda model: model)
    assert running.log == []
    for module in model.modules():
        for value in (module, *vars(module).values()):
            assert "tilewright" not in getattr(value, "__module__", "")


def test_an_unknown_release_gets_only_attention(tmp_path, monkeypatch):
    model = checkpoints.save("qwen3", tmp_path)
    monkeypatch.setattr(_loading, "RELEASE", "9.9")
    with engine(tmp_path) as running:
        assert errors(model, running.generate(prompts([3, 70]))).max() < 2e-4
        assert set(running.kernels()) == {"write_kv_cache", "paged_attention"}
    assert "does not know vLLM 9.9" in running.log[0]


def test_start_up_stops_at_a_cache_that_we_cannot_read(tmp_path):
    checkpoints.save("qwen3", tmp_path)
    with (
        pytest.raises(ValueError, match="an fp8 cache needs a 16-bit model"),
        engine(tmp_path, kv_cache_dtype="fp8"),
    ):
        pass


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "a model of that type"),
        ({"head_size": 1024}, "head_size"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_sparse": True}, "sparse"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"device_capability": SimpleNamespace(major=7)}, "compute capability"),
    ],
)
def test_the_backend_claims_only_what_it_does(asked, reason):
    flags = ("use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales")
    usual = dict.fromkeys(flags, False) | {
        "head_size": 128,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": "auto",
        "block_size": 16,
        "attn_type": "decoder",
        "device_capability": SimpleNamespace(major=9),
    }
    assert _selection.Backend.validate_configuration(**usual) == []
    (given,) = _selection.Backend.validate_configuration(**usual | asked)
    assert reason in given


@pytest.mark.parametrize(("chunks", "name"), [(False, "CUSTOM"), (True, "TRITON_ATTN")])
def test_batch_invariance_needs_whole_prompts(chunks, name, monkeypatch):
    monkeypatch.setattr(_selection, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    config = SimpleNamespace(
        model_config=None,
        scheduler_config=SimpleNamespace(enable_chunked_prefill=chunks),
        cache_config=SimpleNamespace(enable_prefix_caching=False),
        speculative_config=None,
    )
    assert _selection._select(config).get_name() == name
