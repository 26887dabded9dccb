"""The product that gives the logits."""

from typing import Any

import torch
from torch import nn

import tilewright as tw
from tilewright.integrations.transformers._accelerate._stock import (
    is_plain_call,
    is_plain_input,
    is_stock_code,
)


def head_forward(head: Any, input: Any) -> Any:
    if is_plain_call() and is_plain_input(input) and _is_plain(head, input):
        logits = tw.gemm(input.reshape(-1, input.shape[-1]), head.weight.T, bias=head.bias)
        return logits.view(*input.shape[:-1], -1)
    return type(head).forward(head, input)


def _is_plain(head: Any, x: torch.Tensor) -> bool:
    if type(head) is not nn.Linear or not is_stock_code(nn.Linear.forward):
        return False
    return all(
        type(each) is nn.Parameter
        and (each.dtype, each.device) == (x.dtype, x.device)
        and not (each.requires_grad and torch.is_grad_enabled())
        for each in (head.weight, head.bias)
        if each is not None
    )
