"""Makes `generate` replay its decode steps.

transformers' loop runs as it is, with its sampling, streamers and stopping criteria. We only note
which cache it decodes over, and the decoder replays the steps that it is asked for on that cache.
"""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.generation.configuration_utils import GenerationMode

from tilewright.integrations.transformers._accelerate import _graphs
from tilewright.integrations.transformers._accelerate._dynamic import (
    dynamic_layers,
    is_dynamic,
    keys_held,
)
from tilewright.integrations.transformers._accelerate._overrides import override
from tilewright.integrations.transformers._accelerate._plan import Plan
from tilewright.integrations.transformers._accelerate._replay import (
    DynamicRun,
    Run,
    StaticRun,
    can_replay,
    tensors_in,
)
from tilewright.integrations.transformers._accelerate._static import capacity, static_layers
from tilewright.integrations.transformers._accelerate._stock import CACHE

# A run has room for this many tokens. It has fewer if they would add more than a share to the
# weights' memory, and more if they add less than that share to the cache's.
RUN_LENGTH, _SHORTEST_RUN, _SHARE = 256, 32, 1 / 32
# Fewer replays than this do not pay for their capture.
_FEWEST_REPLAYS = 3
_ONE_TOKEN_A_STEP = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_SPOILED = "previous error during capture"  # As CUDA words cudaErrorStreamCaptureInvalidated.


def _room(plan: Plan, hidden: Tensor, past: int) -> int:
    heads = [layer.heads for layer in plan.layers]
    token = sum(2 * each.keys * each.dim for each in heads) * len(hidden) * hidden.itemsize
    affordable = int(_SHARE * sum(x.nbytes for x in tensors_in(plan)) / token)
    return max(min(RUN_LENGTH, max(affordable, _SHORTEST_RUN)), int(_SHARE * past))


class Generation:
    """One call of `generate`. It replays steps until the cache holds `longest` tokens."""

    def __init__(self, cache: Any, longest: int) -> None:
        self.cache, self.longest, self.thread = cache, longest, threading.get_ident()
        self._run: Run | None = None
        self._may_capture = True

    def step(
        self,
        read: Callable[[], Plan | None],
        hidden: Tensor,
        positions: Tensor | None,
        padding: Tensor | None,
    ) -> Tensor | None:
        """The last hidden state, or None if this step is not one to replay."""
        run, self._run = self._run, None
        if not self.longest or positions is None or hidden.shape[1] != 1 or torch.is_grad_enabled():
            return None
        padded = padding is not None
        if run is not None and run.continues(self.cache.layers, hidden, positions, padded):
            if run.replay is not None:
                # The model is checked while the GPU works. If it has changed, the step is redone.
                run.start(hidden, positions, padding)
            if run.follows(read()):
                if run.replay is None:
                    self._capture(run, hidden.device)
                    run.start(hidden, positions, padding)
                self._run = run
                return run.finish()
            if run.replay is not None:
                run.abandon()

        del run  # Its tensors are then freed one by one, as the next run takes their keys.
        plan = read()
        if plan is None or not can_replay(plan):
            return None
        growing = is_dynamic(self.cache)
        layers = (dynamic_layers if growing else static_layers)(self.cache, plan, hidden)
        if not layers or not all(map(keys_held, layers)):
            return None
        past = int(layers[0].get_seq_length())
        longest = self.longest if growing else min(self.longest, capacity(layers, plan))
        length = min(_room(plan, hidden, past), longest - past)
        if length < 1:
            return None
        run = (DynamicRun if growing else StaticRun)(
            plan, layers, length, hidden, positions, padded
        )
        run.start(hidden, positions, padding)  # Uncaptured, which loads the kernels.
        self._run = run
        return run.finish()

    def _capture(self, run: Run, device: torch.device) -> None:
        if not (self._may_capture and _graphs.can_capture(device)):
            return
        if run.length - run.taken < _FEWEST_REPLAYS:
            return
        with _graphs.CAPTURING:
            # During a capture, torch lets no other thread draw random numbers.
            if any(each.thread != self.thread for each in list(_GENERATIONS.values())):
                return
            try:
                run.replay = _graphs.capture(run.step, device)
            except RuntimeError as error:
                # A graph may lack memory, and another thread may spoil its capture.
                if not (isinstance(error, torch.OutOfMemoryError) or _SPOILED in str(error)):
                    raise
                self._may_capture = False
                warnings.warn(f"generate goes on without a CUDA graph: {error}", stacklevel=2)


# The calls under way, by the id of their config.
_GENERATIONS: dict[int, Generation] = {}


def generation_over(cache: Any) -> Generation | None:
    thread = threading.get_ident()
    for each in reversed(list(_GENERATIONS.values())):
        if cache is not None and each.cache is cache and each.thread == thread:
            return each
    return None


def override_methods(model: Any) -> None:
    override(model, "_prepare_cache_for_generation", prepare_cache)
    override(model, "_valid_auto_compile_criteria", should_compile)
    override(model, "create_masks_for_generate", create_masks)


def prepare_cache(
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> None:
    config = generation_config
    type(model)._prepare_cache_for_generation(
        model, config, model_kwargs, generation_mode, batch_size, max_cache_length
    )
    if config is model.generation_config:  # The caller is not `generate`.
        return
    replayed = generation_mode in _ONE_TOKEN_A_STEP and not config.is_assistant
    with _graphs.CAPTURING:
        _GENERATIONS[id(config)] = Generation(
            model_kwargs.get(CACHE), max_cache_length if replayed else 0
        )
    # The config is the call's own copy, so it dies when the call ends, in whatever way.
    weakref.finalize(config, _GENERATIONS.pop, id(config), None)


def should_compile(model: Any, inputs: dict[str, Any], config: Any) -> bool:
    """transformers compiles the model for any static cache. Now it must be asked to."""
    asked = config.compile_config is not None
    return asked and bool(type(model)._valid_auto_compile_criteria(model, inputs, config))


def _is_compiled(model: Any) -> bool:
    return bool({"forward", "_compiled_call"} & vars(model).keys() or model._compiled_call_impl)


def create_masks(model: Any, **inputs: Any) -> Any:
    """For a static cache, `generate` builds 4-D masks. Only a compiled model is better for them."""
    if _is_compiled(model):
        stock = masking_utils.create_masks_for_generate
        return getattr(type(model), "create_masks_for_generate", stock)(**inputs)
    return inputs["attention_mask"]
