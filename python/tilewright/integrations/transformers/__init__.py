"""Our kernels in Hugging Face transformers: for a whole model, or as its attention and experts."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from tilewright.integrations.transformers._accelerate import accelerate
from tilewright.integrations.transformers._attention import attention_forward
from tilewright.integrations.transformers._batching import paged_attention_forward
from tilewright.integrations.transformers._experts import experts_forward
from tilewright.integrations.transformers._mask import make_mask
from tilewright.integrations.transformers._patches import patch_transformers

__all__ = ["accelerate", "register"]


def register() -> None:
    """Makes "tilewright" an `attn_implementation` and an `experts_implementation`."""
    AttentionInterface.register("tilewright", attention_forward)
    AttentionInterface.register("paged|tilewright", paged_attention_forward)
    # transformers drops the padding, without a word, for a name that has no mask function.
    AttentionMaskInterface.register("tilewright", make_mask)
    ExpertsInterface.register("tilewright", experts_forward)
    FP8ExpertsInterface.register("tilewright", experts_forward)
    patch_transformers()
