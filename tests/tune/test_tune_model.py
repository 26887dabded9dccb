"""`tilewright tune --model` finds every linear layer that transformers builds from a config."""

import pytest
import torch

from tilewright._tuning.entries import TypeFlags
from tilewright._tuning.sizes import Gemm
from tilewright.tune.model import model_entries

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "phi3", "gemma2", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"],
)
def test_no_weight_is_missed(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    sizes = [entry.size for entry in model_entries(tmp_path, TypeFlags(), [5], tp=1)]
    stored = {
        (*[s.groups] * bool(s.groups), *((s.n, s.k) if s.b_column_major else (s.k, s.n)))
        for s in sizes
        if isinstance(s, Gemm)
    }
    weights = {
        name: tuple(weight.shape)
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and "wpe" not in name
    }
    assert len(weights) > 16
    assert {name: shape for name, shape in weights.items() if shape not in stored} == {}


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    def download(name, file):
        if name != "some-lab/Tiny-1.5B":
            raise OSError("404")
        return str(tmp_path / "cache" / file)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    transformers.AutoConfig.for_model("llama").save_pretrained("cache")
    transformers.AutoConfig.for_model("gpt2").save_pretrained("gpt2")

    def hidden_size(model):
        return model_entries(model, TypeFlags(), [5], tp=1)[0].size.k

    assert (hidden_size("some-lab/Tiny-1.5B"), hidden_size("gpt2")) == (4096, 768)
    with pytest.raises(ValueError, match=r"some-lab/other is no file or folder here, .* 404"):
        hidden_size("some-lab/other")
    for path in ("config.json", "./llama", "models/big/llama"):
        with pytest.raises(FileNotFoundError):
            hidden_size(path)
