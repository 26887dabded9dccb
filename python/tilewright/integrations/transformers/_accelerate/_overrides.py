"""Overrides a method of one module, and not of its class."""

import inspect
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any


class Override:
    """A bound method that follows its module through `deepcopy` and `pickle`.

    It holds the module weakly, or `del model` would free nothing until the next collection.
    """

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        self._module, self._function = weakref.ref(module), function
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self._module(), self.__name__, self._function)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return self._function.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        module = self._module()
        method = inspect.getattr_static(type(module), self.__name__, self._function)
        return inspect.signature(method.__get__(module))


def override(module: Any, name: str, function: Callable[..., Any]) -> bool:
    """Does nothing, and says so, if we or anyone else have already overridden the method."""
    if name in vars(module):
        return False
    vars(module)[name] = Override(module, name, function)
    override(module, "_replicate_for_data_parallel", _replicate)
    return True


def _replicate(module: Any) -> Any:
    """DataParallel's replicas are shallow copies, whose overrides would run the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if type(value) is Override:
            del vars(replica)[name]
    return replica


def is_overridden(module: Any) -> bool:
    """Whether calling the module leads straight to a `forward` of ours."""
    return type(vars(module).get("forward")) is Override and module._compiled_call_impl is None
