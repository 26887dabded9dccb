"""The tuner's precautions with an operator that has never run on its hardware."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from tilewright._measuring.isolation import abandon, watched
from tilewright.stress import attention_cases, product_cases
from tilewright.stress.dice import Dice

_DRAWS = {
    "gemm": (product_cases.gemm, product_cases.linear),
    "grouped_gemm": (product_cases.grouped, product_cases.moe),
    "attention": (attention_cases.usual, attention_cases.dense),
    "paged_attention": (attention_cases.paged,),
}
_CASES = 12
_MOST_DRAWS = 400
_NO_EPILOGUE = {"out_dtype"}


@contextmanager
def on_trial(
    device: torch.device, operators: Sequence[str], allowance: float = 0
) -> Iterator[None]:
    """These operators get the blame for a hang, a crash or an error of CUDA's."""
    with watched(device, *operators, allowance=allowance):
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError):
                abandon("raised: " + str(error).partition("\n")[0])
            raise


@cache
def random_fault(operator: str, operation: str, device: torch.device) -> str | None:
    """What is wrong in some of `stress`'s random cases.

    A winner serves its size under any epilogue or option, but the race checks only the bare call.
    """
    draws, checked = _DRAWS[operation], 0
    for number in range(_MOST_DRAWS):
        trial = draws[number % len(draws)](Dice(f"tune {number}", device))
        if trial.problem.options.keys() <= _NO_EPILOGUE or operator not in trial.operators():
            continue
        with on_trial(device, [operator]):
            fault = trial.fault(operator)
        if fault:
            return f"with {trial}: {fault}"
        if (checked := checked + 1) == _CASES:
            return None
    return f"it supports only {checked} of {_MOST_DRAWS} random cases, too few to trust it"
