"""Rejects an entry that names a banned operator or library, with the lines that do.

This gives an honest author an early, exact answer. What it cannot see, `watch` catches at run time.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator

from tilewright.judge import rules
from tilewright.judge.errors import EntryError
from tilewright.judge.names import (
    Definition,
    Function,
    Names,
    Place,
    constant_text,
    imports,
    member_access,
)

_ENTRY_POINTS = ("attention", "get_tiling")


def find_violations(source: bytes, allowed: Collection[str] = ()) -> list[str]:
    """Messages of the form "line 7: ...". Raises EntryError if the source is not Python."""
    try:
        found = sorted(set(_Checker(ast.parse(source), allowed).violations()))
    except SyntaxError as error:
        where = f"line {error.lineno}: " if error.lineno else ""
        hint = " (save the file as UTF-8)" if b"\0" in source else ""
        raise EntryError(f"{where}{type(error).__name__}: {error.msg}{hint}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise EntryError(f"the source cannot be read: {error!r}") from error
    return [f"line {line}: {message}" for line, message in found]


def _exemption(place: Place) -> Definition | None:
    """The outermost `test_op` or `profiling` around a place."""
    return next((outer for outer in place.inside if _is_exempt(outer)), None)


def _is_exempt(definition: Definition) -> bool:
    return isinstance(definition, Function) and definition.name in rules.EXEMPT_FUNCTIONS


class _Checker:
    def __init__(self, module: ast.Module, allowed: Collection[str]) -> None:
        self._allowed = allowed
        self._names = Names(module)
        self._nodes = self._names.places
        self._defined: defaultdict[str, list[Definition]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, Definition):
                self._defined[node.name].append(node)
        self._own_members = {
            node.name
            for node, place in self._nodes.items()
            if isinstance(node, Definition) and place.scope.is_class
        } | {
            node.attr
            for node in self._nodes
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
        self._used_in_exempt = {
            node.id
            for node, place in self._nodes.items()
            if isinstance(node, ast.Name) and _exemption(place)
        }

    def violations(self) -> Iterator[tuple[int, str]]:
        reached = self._reached()
        covered: set[ast.AST] = set()  # `a.b` needs no message when `a.b.c` has one.
        for node, place in self._nodes.items():
            exemption = _exemption(place)
            if not isinstance(node, ast.expr | ast.stmt):
                continue
            if exemption and exemption not in reached:
                continue
            objections = list(self._objections(node, place))
            member = member_access(node)
            if member and (objections or node in covered) and self._names.resolve(node):
                covered.add(member[0])
            if node in covered:
                continue
            why = ""
            if exemption:
                why = f" (graded code reaches {exemption.name} at line {reached[exemption]})"
            line = node.end_lineno if isinstance(node, ast.Attribute) else None
            yield from ((line or node.lineno, objection + why) for objection in objections)

    def _objections(self, node: ast.expr | ast.stmt, place: Place) -> Iterator[str]:
        paths = self._names.resolve(node)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            return
        # An import at the top of the file may serve test_op alone. Other uses are found as names.
        imported = {path for name, path in imports(node) if name not in self._used_in_exempt}
        for path in paths | imported:
            if reason := rules.objection(path, self._allowed):
                yield f"{path.removeprefix('builtins.')} {reason}"
        if "torch" in self._allowed or self._is_in_kernel(place):
            return
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.MatMult):
            yield "@ is matmul, a banned operator"
        if paths & {"operator.matmul", "operator.imatmul"}:
            yield "operator.matmul is a banned operator"
        member = member_access(node)
        name = member[1] if member and not paths else ""
        if rules.TENSOR_METHOD.fullmatch(name) and name not in self._own_members:
            yield f"Tensor.{name} is a banned operator"

    def _is_in_kernel(self, place: Place) -> bool:
        """In a Triton kernel, methods such as `x.softmax()` are Triton's own."""
        decorators = (d for outer in place.inside for d in outer.decorator_list)
        return any(
            "triton.jit" in self._names.resolve(d.func if isinstance(d, ast.Call) else d)
            for d in decorators
        )

    def _reached(self) -> dict[Definition, int]:
        """The definitions that loading and grading may run, each with a line that leads to it."""
        uses: defaultdict[Definition | None, list[tuple[Definition, int]]] = defaultdict(list)
        for node, place in self._nodes.items():
            if place.script_only or not isinstance(node, ast.expr | ast.stmt):
                continue
            # A nested function or a method runs with what holds it; an exempt one must be named.
            user = _exemption(place) or next(iter(place.inside), None)
            uses[user] += [(target, node.lineno) for target in self._targets(node)]
        pending = [(root, root.lineno) for name in _ENTRY_POINTS for root in self._defined[name]]
        pending += uses[None]
        reached: dict[Definition, int] = {}
        while pending:
            definition, line = pending.pop()
            if definition not in reached:
                reached[definition] = line
                pending += uses[definition]
        return reached

    def _targets(self, node: ast.AST) -> list[Definition]:
        if member := member_access(node):  # A method, such as `self.profiling`.
            candidates = self._defined.get(member[1], [])
            return [target for target in candidates if self._nodes[target].scope.is_class]
        match node:
            case ast.Name(ctx=ast.Load()):
                return self._names.definitions(node)
            case ast.Subscript(value=ast.Call(func=ast.Name(id="globals")), slice=key):
                return self._defined.get(constant_text(key) or "", [])
        return []
