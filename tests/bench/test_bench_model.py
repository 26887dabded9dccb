"""`tilewright bench model`, on the CPU and with short prompts."""

import json

import pytest
import torch

import tilewright as tw
from tilewright.bench import generation, model
from tilewright.bench.generation import Batch, peak_bytes
from tilewright.cli import main


@pytest.fixture
def bench(monkeypatch, tmp_path):
    batches = (Batch("experts", "qwen3_moe", (9,)), Batch("padded", "llama", (9, 4)))
    monkeypatch.setitem(model.BATCHES, "cpu", batches)
    monkeypatch.setattr(generation, "_CPU_SHRINKS_BY", 16)
    path = tmp_path / "model.json"

    def run(*flags):
        words = ["bench", "model", "--cpu", "--layers=1", "--rounds=1", f"--json={path}", *flags]
        status = main(words)
        return status, json.loads(path.read_text())["rows"] if path.exists() else None

    return run


def test_both_sides_are_measured(bench, capsys, calls, products):
    status, rows = bench()
    assert status == 0
    for row in rows:
        assert row["name"] in ("experts", "padded") and row["logits_difference"] < 1e-4
        assert row["transformers"]["attention"] == "sdpa"
        for side in ("tilewright", "transformers"):
            assert row[side]["decode_tokens_per_second"] > 0 and row[side]["peak_bytes"] > 1 << 20
    # Our side alone makes our calls: to check, to time, and to measure memory.
    steps = 3 * (generation.DECODE_STEPS + 1)
    assert (len(calls), len(products)) == (2 * steps, steps)
    assert "Decode tokens/s" in capsys.readouterr().out


def test_a_wrong_row_is_not_timed_and_spares_the_next(bench, capsys, monkeypatch):
    monkeypatch.setattr(tw, "moe", lambda x, *_, **__: torch.randn_like(x))
    status, (wrong, right) = bench()
    assert status == 1
    assert wrong["tilewright"] is None and right["tilewright"] is not None
    assert "experts failed: ArithmeticError: the logits differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"), [("--window=5", "--window does not apply"), ("--only=x", "matches none")]
)
def test_wrong_flags(bench, capsys, flag, message):
    assert bench(flag) == (2, None)
    assert message in capsys.readouterr().err


def test_neither_another_kind_of_file_nor_a_failed_run_loses_anything(bench, tmp_path, monkeypatch):
    path = tmp_path / "model.json"
    path.write_text('{"rows": "mine"}')
    assert bench() == (2, "mine")
    path.write_text('{"suite": "model", "device": "CPU", "rows": "earlier"}')
    monkeypatch.setattr(model, "build", lambda *_: 1 / 0)
    assert bench() == (1, "earlier")


def test_peak_memory_counts_what_is_alive_at_once(device):
    def work():
        kept = torch.empty(1 << 18, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty(1 << 19, dtype=torch.uint8, device=device)
        del kept

    assert peak_bytes(work, device) == 3 << 18
