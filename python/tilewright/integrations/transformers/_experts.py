"""The function that a model's experts call.

A layer is one `moe` call if a probe shows that to be the same thing. Otherwise its own gate and
norm are called around two grouped GEMMs, so an unknown gate costs time, not correctness.
"""

import ctypes
from dataclasses import astuple
from operator import is_
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations._experts import Gate, Projection, run_experts
from tilewright.integrations.transformers._probe import fusable_gate


class _Verdict:
    """The probe's result. It is kept on the layer, and holds until an attribute there changes."""

    def __init__(self, module: Any) -> None:
        self.gate = gate = fusable_gate(module)
        extras = ("has_bias", "is_transposed", "has_post_expert_norm")
        self.plain = gate is not None and gate == Gate(gate.activation)
        self.plain &= not any(getattr(module, name, False) for name in extras)
        vars(module)["_tilewright"] = self
        self.evidence = _evidence(module)


def _evidence(module: Any) -> tuple[Any, ...]:
    return (
        getattr(type(module), "_apply_gate", None),
        *module._modules.values(),
        *vars(module).values(),
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gate_for_compiler(identity: int) -> tuple[Any, ...] | None:
    """The compiler passes only constants here, so the layer that it is tracing comes as its id."""
    gate = fusable_gate(ctypes.cast(identity, ctypes.py_object).value)
    return None if gate is None else astuple(gate)


def _traced_gate(module: Any, hidden_states: Tensor) -> Gate | None:
    fields = _gate_for_compiler(id(module))
    if fields is None:
        return None
    # The result is unused. Tracing the gate makes the compiler guard every setting that it reads.
    module._apply_gate(
        hidden_states.new_empty(1, module.gate_up_proj.shape[1 + module.is_transposed])
    )
    return Gate(*fields)


def _projection(module: Any, name: str) -> Projection:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if weight.itemsize > 1:
        return Projection(weight.mT if module.is_transposed else weight, bias)
    form = (weight.dtype, tuple(module.block_size or ()), module.activation_scheme)
    if form != (torch.float8_e4m3fn, (128, 128), "dynamic"):
        raise UnsupportedError(
            f"the experts' type, block size and activation scheme are {form}, but quantised "
            "experts must have float8_e4m3fn, (128, 128) and 'dynamic'"
        )
    return Projection(weight, bias, getattr(module, f"{name}_scale_inv"))


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes and returns [T,H]. Under expert parallelism, other ranks' ids are past the last."""
    if torch.compiler.is_dynamo_compiling():
        gate = _traced_gate(module, hidden_states)
    else:
        verdict, evidence = vars(module).get("_tilewright"), _evidence(module)
        seen = () if verdict is None else verdict.evidence
        if len(seen) != len(evidence) or not all(map(is_, seen, evidence)):
            verdict = _Verdict(module)
        gate = verdict.gate
        # Decoding is bound by the host, so the usual layer goes straight to the kernels.
        if verdict.plain and (gate_up := module.gate_up_proj).dtype == hidden_states.dtype:
            down, name = module.down_proj, gate.activation
            return tw.moe(hidden_states, gate_up, down, top_k_index, top_k_weights, activation=name)

    up = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    activate = gate or (module._apply_gate if module.has_gate else module.act_fn)
    layer = (up, activate, _projection(module, "down_proj"))
    normed = getattr(module, "has_post_expert_norm", False)
    rest = (top_k_index, top_k_weights, module._apply_post_expert_norm if normed else None)
    if up.scale is not None or hidden_states.dtype == up.weight.dtype:
        return run_experts(hidden_states, *layer, *rest)
    # Autocast leaves the output of a norm in fp32.
    return run_experts(hidden_states.to(up.weight.dtype), *layer, *rest).to(hidden_states.dtype)
