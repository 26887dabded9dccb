"""Discovery, and the operators that it finds. Running one is a plain call that names it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright._discovery import Inquiry, OperatorMetadata
from tilewright._native import library
from tilewright._parameters import Kind, check
from tilewright.operators._arguments import Arguments

TARGETS: tuple[str, ...] = library.target_names()


@dataclass(frozen=True)
class CompiledArtifact:
    """An operator that has accepted a problem. Its code is in the library, so this holds none."""

    operation: str
    operator_name: str


@dataclass(frozen=True)
class Operator:
    """One kernel for one operation.

    Its methods answer for the target that it was found for, unless they are given another.
    """

    operation: str
    """The name of the plain call, such as "grouped_gemm"."""
    metadata: OperatorMetadata
    target_sm: str | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        """What the plain call takes as `backend`."""
        return self.metadata.name

    def supports(self, args: Arguments, target_sm: str | None = None) -> bool:
        """If it does, it also supports any other number of rows of the same types and layout."""
        target = self._target(args, target_sm)
        try:
            return bool(self._inquiry(args).operators(target))
        except ValueError:
            return False

    def get_workspace_size(self, args: Arguments, target_sm: str | None = None) -> int:
        """The bytes that `run` will borrow from torch's allocator."""
        target = self._target(args, target_sm)
        return self._inquiry(args).workspace_size(target)

    def compile(self, args: Arguments, target_sm: str | None = None) -> CompiledArtifact:
        """Raises ValueError, with the reason, unless the arguments are supported.

        Kernels are compiled with the library, so there is no more to do. Tensors may be fake.
        """
        self.get_workspace_size(args, target_sm)
        return CompiledArtifact(self.operation, self.name)

    def run(self, args: Arguments, compiled_artifact: CompiledArtifact | None = None) -> Any:
        """Makes the plain call with this kernel, on torch's current stream."""
        _check_arguments(args)
        self._check_operation(args)
        if compiled_artifact is not None:
            self._check_artifact(compiled_artifact)
        return type(args).call(**args.keywords(), backend=self.name)

    def _target(self, args: Arguments, target_sm: str | None) -> str | None:
        _check_question(args, target_sm)
        return target_sm or self.target_sm

    def _inquiry(self, args: Arguments) -> Inquiry:
        self._check_operation(args)
        return _inquiry(args, self.name)

    def _check_operation(self, args: Arguments) -> None:
        if args.call.__name__ != self.operation:
            raise ValueError(
                f"args is for {args.call.__name__}, but must be for {self.operation}, "
                "as this operator is"
            )

    def _check_artifact(self, artifact: CompiledArtifact) -> None:
        if not isinstance(artifact, CompiledArtifact):
            raise TypeError(
                f"compiled_artifact must come from compile, not be a {type(artifact).__name__}"
            )
        if artifact.operation != self.operation or artifact.operator_name != self.name:
            raise ValueError(
                f"compiled_artifact is of {artifact.operator_name} for {artifact.operation}, "
                f"but must be of this operator: {self.name} for {self.operation}"
            )


def get_operators(
    args: Arguments,
    metadata_filter: Callable[[OperatorMetadata], bool] | None = None,
    target_sm: str | None = None,
) -> list[Operator]:
    """The operators that support the arguments, fastest first. If there are none, ask `explain`.

    Those whose `metadata.never_run` is true come last, unless they have won in tuning.

    Args:
        args: Its tensors may be fake, or on another device than the target: none is read.
        metadata_filter: Keeps only the operators for which it is true.
        target_sm: One of TARGETS, which need not be present. By default, the tensors' device.
    """
    _check_question(args, target_sm)
    if metadata_filter is not None and not callable(metadata_filter):
        raise TypeError(
            f"metadata_filter must be a function or None, not {metadata_filter!r}; "
            "give a target as target_sm="
        )
    try:
        choices = _inquiry(args).operators(target_sm)
    except ValueError:
        return []
    found = filter(metadata_filter, (choice.metadata for choice in choices))
    return [Operator(args.call.__name__, metadata, target_sm) for metadata in found]


def explain(args: Arguments, target_sm: str | None = None) -> list[str]:
    """Why operators were turned down, a line for each reason, or what is wrong with `args`."""
    _check_question(args, target_sm)
    try:
        return _inquiry(args).explain(target_sm)
    except ValueError as error:
        return [str(error)]


def _inquiry(args: Arguments, backend: str | None = None) -> Inquiry:
    return Inquiry(type(args).call, **args.keywords(), backend=backend)


def _check_arguments(args: Arguments) -> None:
    if not isinstance(args, Arguments):
        raise TypeError(f"args must be such as GemmArguments, not {type(args).__name__}")


def _check_question(args: Arguments, target_sm: str | None) -> None:
    """A question that is put wrongly raises: an empty answer would hide the slip."""
    _check_arguments(args)
    check("target_sm", Kind.NAME, target_sm)
    if target_sm is not None and target_sm not in TARGETS:
        raise ValueError(f"target_sm is {target_sm!r}, but must be None or one of {TARGETS}")
