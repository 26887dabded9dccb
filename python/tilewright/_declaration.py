"""An operation as Python sees it. Its fields come from its declaration in src/ops/NAME/op.h."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright._autocast import Policy
from tilewright._native import library
from tilewright._parameters import REAL_DEVICES, Given, Kind, check

_DECLARED = library.operations()


@dataclass(frozen=True)
class Native:
    """What the library offers for an operation. A function takes a value for each parameter."""

    fields: tuple[tuple[str, str, str], ...]
    """Each field's role, name and kind."""
    takes_bytes: bool
    """Whether a tensor may be uint8."""
    direct: Callable[..., Any]
    """The whole call. If torch's dispatcher is needed, or an argument is of a wrong kind, it does
    nothing and returns NotImplemented."""
    run: Callable[..., Any]
    """Gives a tuple of the outputs, whatever autograd or a tracer may think."""
    output_layouts: Callable[..., Any]
    list_operators: Callable[..., Any]
    explain: Callable[..., Any]
    workspace_size: Callable[..., Any]
    """These four take described tensors. The last three first take a target, or None."""
    search: Callable[..., Any] | None
    """Only for an operation that can be tuned."""


class Operation:
    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        autocast: Policy,
        defaults: Mapping[str, Callable[[Given], float]],
        batch_of_one: bool,
        added: Sequence[str],
    ) -> None:
        self.name, self.signature = name, signature
        self.autocast, self.defaults, self.batch_of_one = autocast, defaults, batch_of_one
        self.native = Native(**_DECLARED[name])
        fields = self.native.fields
        inputs = {field: Kind[kind] for role, field, kind in fields if role != "output"}
        self.written = tuple(field for role, field, _ in fields if role == "written")
        self.outputs = tuple(
            None if kind == "TENSOR" else f"return_{field}"
            for role, field, kind in fields
            if role == "output"
        )
        """For each output, the flag that asks for it, or None if it is always made."""

        flags = {flag: Kind.FLAG for flag in self.outputs if flag}
        self.parameters = inputs | flags | {"out": Kind.OPTIONAL_TENSOR, "backend": Kind.NAME}
        """Those of the native functions, in order."""

        # torch's operator is functional, so it takes the type of `out` in its place.
        out_dtype = {"out_dtype": Kind.OPTIONAL_DTYPE} if "out" in signature.parameters else {}
        never_none = {x: Kind[inputs[x].name.removeprefix("OPTIONAL_")] for x in defaults}
        self.schema = inputs | never_none | {"backend": Kind.NAME} | out_dtype | flags
        """The parameters of torch's operator, in order."""
        self.packings = {f"{x}_packed": x for x, kind in inputs.items() if kind is Kind.WEIGHTS}
        """For each of the schema's packings, the weights that it describes."""
        self.schema |= dict.fromkeys(self.packings, Kind.PACKING)
        self.added = {
            name: None if name in self.packings else signature.parameters[name].default
            for name in added
        }
        """Those that end the schema, with their defaults."""
        for late in added:
            self.schema[late] = self.schema.pop(late)

        ours, theirs = signature.parameters.keys(), self.parameters.keys()
        if unmatched := (ours - theirs) | (theirs - ours - {"out", "out_dtype"}):
            raise TypeError(f"{name}: only one of Python and C++ declares {sorted(unmatched)}")

    def bind(self, /, *args: Any, **kwargs: Any) -> Given:
        """The parameters' values in a call of the public function."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return {name: bound.arguments.get(name) for name in self.parameters}

    def check(self, given: Given, devices: tuple[str, ...] = REAL_DEVICES) -> None:
        """Raises if any argument is of a kind that the library cannot be given."""
        for name, kind in self.parameters.items():
            written, takes_bytes = name in self.written, self.native.takes_bytes
            check(name, kind, given[name], devices, written=written, takes_bytes=takes_bytes)
