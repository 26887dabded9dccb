"""Random problems, and a check of any result against fp64.

The test suite and the benchmarks both use it, on any device::

    problem = dense_problem(2, 300, 300, Spec(heads=8, kv_heads=2), causal=True)
    fault = Expectation(problem).fault(*problem.run(return_lse=True))
    assert fault is None, fault
"""

from tilewright.testing.accuracy import Expectation
from tilewright.testing.builders import Spec, dense_problem, packed_problem, paged_problem
from tilewright.testing.checkpoints import Checkpoint, Scheme, random_checkpoint
from tilewright.testing.oracle import Sample
from tilewright.testing.problem import Problem
from tilewright.testing.product_accuracy import ProductExpectation
from tilewright.testing.product_builders import (
    Operands,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.products import ExpertLayer, Product, RoutedLayer

__all__ = [
    "Checkpoint",
    "Expectation",
    "ExpertLayer",
    "Operands",
    "Problem",
    "Product",
    "ProductExpectation",
    "RoutedLayer",
    "Sample",
    "Scheme",
    "Spec",
    "dense_problem",
    "expert_layer",
    "gemm_problem",
    "grouped_problem",
    "packed_problem",
    "paged_problem",
    "random_checkpoint",
    "routed_layer",
]
