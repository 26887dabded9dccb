"""The keywords that reach an attention function, beyond those that it names and uses.

Models pass down whatever they were called with. A keyword is harmless only if it is listed here,
or is an input of the model that its `eager` attention does not take. Any other may be a new term of
the softmax, so it raises unless it is None.
"""

import warnings
from typing import Any

from tilewright.integrations._arguments import UnsupportedError, refuse_dropout
from tilewright.integrations.transformers._modeling import is_input_of_other_parts

HARMLESS = frozenset(
    (
        # The mask says the same. They count only where there is none.
        *("is_causal", "sliding_window"),
        # Hints for flash-attn.
        *("max_length_q", "max_length_k", "deterministic"),
        # Inputs of a model's other parts.
        *("position_ids", "cache_position", "use_cache", "seq_idx", "token_type_ids"),
        *("mm_token_type_ids", "image_sizes", "image_grid_thw", "video_grid_thw", "grid_thw"),
        # What a model is to return, and the inputs of its loss.
        *("return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),
        # A tokenizer's other results.
        *("special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length"),
    )
)
_HARMLESS_IN_BATCHING = HARMLESS | {
    *("cache", "read_index", "write_index", "max_seqlen_q", "max_seqlen_k"),
    *("logits_indices", "logits_processor_args"),
}


def check_keywords(
    module: Any, dropout: float, extras: dict[str, Any], batching: bool = False
) -> None:
    refuse_dropout("the attention dropout of a model in training mode", dropout)
    harmless = _HARMLESS_IN_BATCHING if batching else HARMLESS
    for name, value in extras.items():
        if value is None or name in harmless:
            continue
        if name == "output_attentions":
            if value:
                warnings.warn('output_attentions needs attn_implementation="eager"', stacklevel=2)
        elif batching or not is_input_of_other_parts(type(module), name):
            raise UnsupportedError(
                f"attention was given {name}, which tilewright does not support"
                f"{' in generate_batch' if batching else ''}: leave it out if you passed it, and "
                'otherwise use attn_implementation="eager"'
            )
