"""Checks that a NaN or an infinity shows in the rows that it touches, and spares the others."""

import math

import torch
from harness import each_operator
from product_cases import operators_of

NAN, INF = math.nan, math.inf


def finite(tensor):
    return tensor.float().isfinite()


def spread_fault(got, clean, must, may):
    """`must` are the rows that have to show the value, and `may` those that are allowed to."""
    if hidden := int((must & finite(got).all(dim=-1)).sum()):
        return f"{hidden} of {int(must.sum())} rows that the value touches are finite"
    same = got.float().isclose(clean.float(), rtol=0.13, atol=0.03).all(dim=-1)
    if changed := int((~same & ~may).sum()):
        return f"{changed} rows have changed, which the value does not touch"
    return None


def check_rows(problem, plant, rows):
    clean = problem.run()
    plant()
    touched = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
    touched[rows] = True
    each_operator(
        operators_of(problem),
        problem,
        lambda name: spread_fault(problem.run(backend=name), clean, touched, touched),
    )
