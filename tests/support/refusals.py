"""Checks that `gemm`, `grouped_gemm` and `moe` refuse a bad argument by name, and write nothing."""

import inspect

import pytest
import torch
from product_cases import destination

from tilewright.testing import ProductExpectation
from tilewright.testing.memory import bits, guards_intact


def arguments_of(problem):
    return inspect.signature(problem.call).bind(*problem.arguments, **problem.options).arguments


def refuses_then_works(problem, error, name, **changes):
    out = destination(problem)
    with pytest.raises(error, match=rf"\b{name}\b"):
        problem.call(**arguments_of(problem) | {"out": out} | changes)
    assert (bits(out) == -1).all()
    assert guards_intact(out)
    assert ProductExpectation(problem).fault(problem.run(out=out)) is None


def check_bad_value(problem, name, value, **others):
    """A tuple is the shape and type of a tensor."""
    if isinstance(value, tuple):
        value = torch.zeros(value[:-1]).to(value[-1])
    refuses_then_works(problem, ValueError, name, **{name: value}, **others)


def check_overlapping_output(problem):
    first = problem.arguments[0]
    before, (rows, columns) = first.clone(), problem.out_shape
    refuses_then_works(problem, ValueError, "out", out=first[:, :columns])
    assert torch.equal(first, before)
    refuses_then_works(problem, ValueError, "out", out=destination(problem)[:1].expand(rows, -1))


def check_two_devices(problem):
    for name, tensor in list(arguments_of(problem).items())[1:]:
        refuses_then_works(problem, ValueError, name, **{name: tensor.cpu()})


def check_backward_raises(problem):
    problem.arguments[1].requires_grad_()
    out = problem.run()
    assert ProductExpectation(problem).fault(out) is None
    with pytest.raises(RuntimeError, match=r"(?i)forward|backward"):
        out.sum().backward()
