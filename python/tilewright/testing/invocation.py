"""The arguments of one call of the library, held so that it can be repeated."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

import tilewright

_Self = TypeVar("_Self", bound="Invocation")


class Invocation:
    """A function of the library with its arguments. Subclasses are dataclasses."""

    options: dict[str, Any]

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        raise NotImplementedError

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional ones: tensors, or packed weights."""
        raise NotImplementedError

    def tensors(self) -> list[torch.Tensor]:
        """All that are among the arguments and the options."""
        values = [*self.arguments, *self.options.values()]
        for weights in [value for value in values if isinstance(value, tilewright.PackedWeights)]:
            values += weights.tensors().values()
        return [value for value in values if isinstance(value, torch.Tensor)]

    def with_options(self: _Self, **options: object) -> _Self:
        """The same tensors with more options, or other values for them."""
        return replace(self, options=self.options | options)  # type: ignore[type-var]

    def run(self, **options: object) -> Any:
        """Makes the call, with further options such as `backend` or `out`."""
        return self.call(*self.arguments, **self.options | options)

    def operators(self, **options: object) -> list[str]:
        """The names of the operators that support the call, fastest first."""
        choices = tilewright.supported_operators(
            self.call, *self.arguments, **self.options | options
        )
        return [choice.name for choice in choices]

    def __str__(self) -> str:
        """One line that holds what is needed to understand a failure."""
        options = (f"{name}={brief(value)}" for name, value in self.options.items())
        return " ".join([self.call.__name__, *map(brief, self.arguments), *options])


@dataclass(frozen=True)
class PlainCall(Invocation):
    """A call about which nothing more needs to be known."""

    function: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return self.function

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """The positional ones."""
        return self.inputs


def brief(value: object) -> str:
    """A tensor as its type and shape, with its strides and alignment where they are unusual."""
    if not isinstance(value, torch.Tensor):
        return str(value)
    strides = "" if value.is_contiguous() else f"@{list(value.stride())}"
    shift = f"+{value.data_ptr() % 16}B" if value.data_ptr() % 16 else ""
    text = f"{value.dtype}{list(value.shape)}{strides}{shift}"
    return text.removeprefix("torch.").replace(" ", "")
