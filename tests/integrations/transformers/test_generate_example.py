"""examples/generate.py, on a real pretrained model."""

import runpy
import sys
from pathlib import Path

import pytest
from accelerated import work
from huggingface_hub import snapshot_download

EXAMPLE = Path(__file__).parents[3] / "examples" / "generate.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_greedy_tokens_equal_eagers(monkeypatch, capsys):
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    except OSError:
        pytest.skip(f"cannot download {MODEL}")
    prompts = ["What is the capital of France?", "Count to ten."]
    options = ["--model", folder, "--device", "cpu", "--max-new-tokens", "8", "--check"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *prompts, *options])
    with work() as seen:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert "gives the same 16 tokens" in printed
    # Each step of each layer, and none of the eager run. The padded prefill takes a mask.
    assert (seen.calls["attention"], seen.calls["append_attention"]) == (30, 7 * 30)
