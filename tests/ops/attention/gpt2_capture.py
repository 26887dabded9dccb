"""Captures GPT-2's Q, K and V on 1024 tokens of text. Their logits are far wilder than random ones.

For a machine that is offline, `python tests/ops/attention/gpt2_capture.py FILE` saves the wildest
heads of every layer in under 16 MB, and TILEWRIGHT_GPT2_CAPTURE=FILE makes the tests read them.
"""

import sys
from pathlib import Path

import torch

MODEL = "openai-community/gpt2"
LAYERS, HEADS, TOKENS = 12, 12, 1024
SAVED_HEADS, SAVED_FROM_EACH_LAYER = 40, 3


@torch.no_grad()
def capture():
    """For each layer, an fp16 tensor [3, heads, tokens, 64]."""
    from transformers import AutoModel, AutoTokenizer

    text = (Path(__file__).parent / "data" / "river.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=TOKENS)
    model, layers = AutoModel.from_pretrained(MODEL), []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, qkv: layers.append(qkv))
    model(torch.tensor([tokens["input_ids"]]))
    return [qkv.view(TOKENS, 3, HEADS, -1).permute(1, 2, 0, 3).half() for qkv in layers]


def wildest_heads(layers):
    """The heads with the largest logits: some from each layer, then the largest of the rest."""
    peaks = torch.stack(
        [(q.float() @ k.float().mT).tril().abs().amax((1, 2)) for q, k, _ in layers]
    )
    peaks.scatter_(1, peaks.topk(SAVED_FROM_EACH_LAYER).indices, torch.inf)
    kept = peaks >= peaks.flatten().topk(SAVED_HEADS).values[-1]
    return [layer[:, heads].contiguous() for layer, heads in zip(layers, kept, strict=True)]


if __name__ == "__main__":
    torch.save(wildest_heads(capture()), sys.argv[1])
