"""The operators are forward only. Whatever would need their derivatives raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def no_backward(gradient: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    """The kernel of torch.ops.tilewright.no_backward."""
    _refuse(name, "backward pass")


def refusal(operator: torch._ops.OpOverload[..., Any]) -> Callable[..., Any]:
    """The operator's kernel for the dispatcher's Autograd key."""
    name = operator.overloadpacket.__name__

    def below(keys: torch.DispatchKeySet, *values: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *values)

    class ForwardOnly(torch.autograd.Function):
        """A compiler traces backward along with forward, so the error waits inside an operator."""

        @staticmethod
        def forward(ctx: Any, *values: Any) -> Any:
            ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in values]
            return below(*values)

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            return tuple(
                torch.ops.tilewright.no_backward(gradients[0], name, *layout) if needed else None
                for layout, needed in zip(ctx.layouts, ctx.needs_input_grad, strict=True)
            )

    def kernel(keys: torch.DispatchKeySet, *values: Any) -> Any:
        tensors = [x for x in values if isinstance(x, Tensor)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            _refuse(name, "forward-mode derivative")
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            if torch._C._are_functorch_transforms_active():
                _refuse(name, "backward pass")
            # A cache is storage, and takes no part in a graph of gradients.
            if operator._schema.returns:
                return ForwardOnly.apply(keys, *values)  # type: ignore[no-untyped-call]
        return below(keys, *values)

    return kernel


def _refuse(name: str, missing: str) -> NoReturn:
    raise RuntimeError(
        f"tilewright.{name} is forward only, and has no {missing}. "
        "Detach its inputs, or train with another kernel."
    )
