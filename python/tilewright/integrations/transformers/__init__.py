"""Our kernels as an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewright.integrations.transformers._attention import attention_forward
from tilewright.integrations.transformers._batching import paged_attention_forward
from tilewright.integrations.transformers._mask import make_mask

__all__ = ["register"]


def register() -> None:
    """Makes "tilewright" and, for `generate_batch`, "paged|tilewright" an `attn_implementation`."""
    AttentionInterface.register("tilewright", attention_forward)
    AttentionInterface.register("paged|tilewright", paged_attention_forward)
    # transformers drops the padding, without a word, for a name that has no mask function.
    AttentionMaskInterface.register("tilewright", make_mask)
