"""Makes an operation's public function from a signature and a docstring."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast, get_args

import torch  # noqa: F401 (for defaults in _SOURCE, such as a dtype)
from torch.compiler import is_dynamo_compiling  # noqa: F401 (for _SOURCE)

from tilewright import _torch_ops
from tilewright._autocast import Policy, lower
from tilewright._declaration import Operation
from tilewright._parameters import Given

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATIONS: dict[Callable[..., Any], Operation] = {}
"""By public function."""

# The hot path. It is written out for each signature, as a dataclass's __init__ is, because handling
# *args and **kwargs would cost as much as the rest of the call. The library declines whatever is
# unusual, a wrong kind of object included, so the second route also words those errors.
_SOURCE = """
def close_over(_operation, _direct):
    def {name}{parameters}:
        if not is_dynamo_compiling():
            _result = _direct({values})
            if _result is not NotImplemented:
                return _result
        return _torch_ops.call(_operation, ({values}))
    return {name}
"""


def operation(
    autocast: Policy | None = None,
    defaults: Mapping[str, Callable[[Given], float]] | None = None,
    batch_of_one: bool = False,
    added: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Gives a function the body of the operation that has its name, and defines torch's operator.

    `**options: Unpack[Options]` stands for each key of that TypedDict, with False as a bool's
    default and None as any other's.

    Args:
        autocast: What torch.autocast does to the operands. By default, nothing.
        defaults: For a number that may be None, but not in torch's schema: what None means.
        batch_of_one: `out` may have a leading 1 or lack it, whatever a new output would.
        added: Parameters that are newer than torch's operator, oldest first. They end its schema,
            with their defaults, so that a program which was saved without them still runs.
            NAME_packed stands for all that packed weights need besides their codes.
    """

    def define(stub: Function) -> Function:
        signature = _spell_out(inspect.signature(stub))
        made = Operation(
            stub.__name__, signature, autocast or lower(), defaults or {}, batch_of_one, added
        )
        _torch_ops.define(made)
        function = _compile(made)
        functools.update_wrapper(function, stub, ("__module__", "__qualname__", "__doc__"))
        del function.__wrapped__  # Or `inspect` would report the stub's signature.
        OPERATIONS[function] = made
        return cast(Function, function)

    return define


def _spell_out(signature: inspect.Signature) -> inspect.Signature:
    *parameters, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    (options,) = get_args(last.annotation)
    for name, hint in options.__annotations__.items():
        default = False if hint is bool else None
        parameters.append(type(last)(name, last.KEYWORD_ONLY, default=default, annotation=hint))
    return signature.replace(parameters=parameters)


def _compile(operation: Operation) -> Any:
    parameters = operation.signature.parameters
    bare = [each.replace(annotation=each.empty) for each in parameters.values()]
    source = _SOURCE.format(
        name=operation.name,
        parameters=inspect.Signature(bare),
        values=", ".join(name if name in parameters else "None" for name in operation.parameters),
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"<tilewright.{operation.name}>", "exec"), globals(), scope)
    function = scope["close_over"](operation, operation.native.direct)
    function.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    function.__annotations__["return"] = operation.signature.return_annotation
    return function
