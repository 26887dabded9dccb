"""The marks of a packed batch, as the caller gave them.

Many models show `position_ids` to neither their mask nor their attention, and some drop
`cu_seq_lens_q` on the way down. So the marks are noted where a call enters the model. Masks and
attention layers look them up there, and a layer that they cannot be applied to raises.
"""

import inspect
import threading
from collections.abc import Callable
from functools import wraps
from itertools import zip_longest
from typing import Any

from torch import Tensor

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers._packing import require

NAMES = ("tilewright", "paged|tilewright")


class Marks:
    """Of one call. `positions` [B,S] is 0 where a text begins, and `tokens` is (B, S).

    `crossed` says that some layers attend to a second sequence, of which the marks say nothing.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], tokens: tuple[int, int]) -> None:
        config, self.tokens = model.config, tokens
        self.crossed = inputs.get("encoder_hidden_states") is not None or (
            config.is_encoder_decoder and "encoder_outputs" in inputs
        )
        self._text_config = None if config.is_encoder_decoder else type(config.get_text_config())
        self.bounds = inputs.get("cu_seq_lens_q"), inputs.get("cu_seq_lens_k")
        self.positions = _restarts(model, inputs, tokens)
        self._in_masks = False

    def cover(self, config: Any) -> bool:
        """Whether a part with this config runs along the tokens, as a vision tower does not."""
        return self._text_config is None or type(config) is self._text_config

    def for_mask(self, batch: int, queries: int) -> Tensor | None:
        """The positions, which the mask that asks for them must then apply."""
        if self.crossed or (batch, queries) != self.tokens:
            return None
        self._in_masks = True
        return self.positions

    def for_layer(
        self, mask: Tensor | None, sizes: tuple[int, int, int]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The bounds for a layer of (B, Sq, Sk) that was passed none."""
        bounded = self.bounds[0] is not None or self.bounds[1] is not None
        if sizes[2] < self.tokens[1] and (bounded or self._in_masks) and not self.crossed:
            return None, None  # It attends to something else, such as a token's earlier states.
        if bounded:
            if self.crossed or sizes[:2] != self.tokens or (mask is None and sizes[1] != sizes[2]):
                raise UnsupportedError(
                    "cu_seq_lens_q does not describe what this model's layers attend to: "
                    "give each text a row"
                )
        elif self.positions is not None and (mask is None or not self._in_masks):
            require(
                self.positions[:, 1:].all(),
                "position_ids restart at 0, but this model cannot keep texts apart by them: pass "
                "cu_seq_lens_q and cu_seq_lens_k too, or an attention_mask if a row is one text",
            )
            self.positions = None  # One text to a row: the other layers need not wait to learn it.
        return self.bounds


class _Call(threading.local):
    def __init__(self) -> None:
        self.entered = False
        self.marks: Marks | None = None


_call = _Call()


def marks_for(config: Any) -> Marks | None:
    """The marks of the call in progress, if they bear on the part that has this config."""
    marks = _call.marks
    return marks if marks is not None and marks.cover(config) else None


def note_marks(kind: Any) -> None:
    """Has a class of models note the marks of each call from outside."""
    stock: Callable[..., Any] = kind.forward
    if hasattr(stock, "notes_marks"):
        return
    names = tuple(inspect.signature(stock).parameters)[1:]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The positions that a model works out for its own parts mark nothing.
        if _call.entered or self.config._attn_implementation not in NAMES:
            return stock(self, *args, **kwargs)
        _call.marks = _find_marks(self, {**dict(zip_longest(names, args)), **kwargs})
        _call.entered = True
        try:
            return stock(self, *args, **kwargs)
        finally:
            _call.entered, _call.marks = False, None

    forward.notes_marks = True  # type: ignore[attr-defined]
    kind.forward = forward


def _find_marks(model: Any, inputs: dict[str, Any]) -> Marks | None:
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] == 1:
        return None
    if all(inputs.get(name) is None for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")):
        return None
    return Marks(model, inputs, (tokens.shape[0], tokens.shape[1]))


def _restarts(model: Any, inputs: dict[str, Any], tokens: tuple[int, int]) -> Tensor | None:
    """[B,S], 0 where `position_ids` begin a text, and 1 where they are 0 for another reason."""
    positions = inputs.get("position_ids")
    if not isinstance(positions, Tensor) or inputs.get("attention_mask") is not None:
        return None
    if positions.shape[-1:] != tokens[1:] or positions.dim() > 3:
        return None
    if positions.dim() > 1 and positions.shape[-2] not in (1, tokens[0]):
        return None
    # An image's rows and columns restart, but only a text's first token is 0 on every axis.
    inside = positions.any(0) if positions.dim() == 3 else positions != 0
    # Positions that never leave 0 tell an encoder to ignore the order.
    inside = (inside | ~inside.any(-1, keepdim=True)).expand(tokens)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) == 0 and inputs.get("input_ids") is not None:
        inside = inside | (inputs["input_ids"] == 0)  # RoBERTa's kin put padding at its own id.
    return inside.int()
