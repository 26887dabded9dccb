"""Runs a model's whole step on our kernels.

A few methods of that one model are overridden, and its classes, config and parameters stay. Nothing
about the model is remembered: each call reads it afresh, and runs it in one of three ways.

    The whole step    Every layer is known, and so are the cache and the mask (`_decoder`).
    Layer by layer    The model builds its masks, and known layers use our kernels (`_layerwise`).
    Its own code      Gradients, tracing and anything else.
"""

from typing import TypeVar

from torch import nn
from transformers import GenerationMixin

from tilewright.integrations.transformers._accelerate import _decoder, _generate, _layerwise
from tilewright.integrations.transformers._accelerate._families import family_of
from tilewright.integrations.transformers._accelerate._head import head_forward
from tilewright.integrations.transformers._accelerate._layer import read_layer
from tilewright.integrations.transformers._accelerate._overrides import override
from tilewright.integrations.transformers._accelerate._stacking import part_in_state_dict
from tilewright.integrations.transformers._accelerate._stock import class_name

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Changes this one model in place to run on tilewright's kernels, and returns it.

    Its outputs and its `state_dict()` stay as they were, and `generate` replays CUDA graphs. Layers
    that are not exactly those of a known family keep their own code, as do calls that need
    gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    for module in model.modules():
        if family_of(module):
            _accelerate_decoder(module)
        elif class_name(module) == _decoder.MULTIMODAL:
            override(module, "forward", _decoder.multimodal_forward)
        elif isinstance(module, GenerationMixin) and any(map(family_of, module.modules())):
            _generate.override_methods(module)
            if type(head := getattr(module, "lm_head", None)) is nn.Linear:
                override(head, "forward", head_forward)
    return model


def _accelerate_decoder(decoder: nn.Module) -> None:
    family = family_of(decoder)
    assert family is not None
    override(decoder, "forward", _decoder.decoder_forward)
    for layer in decoder.get_submodule("layers").children():
        if class_name(layer) == family.layer and override(layer, "forward", _layerwise.forward):
            layer.register_state_dict_post_hook(part_in_state_dict)
            read_layer(layer, family)  # This stacks its weights.
