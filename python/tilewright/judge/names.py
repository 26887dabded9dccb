"""Says what the names in a Python file stand for, without running it.

`F.softmax`, `soft` after `from torch import softmax as soft`, and `getattr(torch, "softmax")` all
resolve to full dotted names, so rules can be about objects and not about spelling.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

#: What these return is the entry's own compiled code, whatever its functions are called.
_EXTENSION_LOADERS = frozenset(
    [
        "torch.utils.cpp_extension.load",
        "torch.utils.cpp_extension.load_inline",
        "ctypes.CDLL",
        "ctypes.cdll.LoadLibrary",
    ]
)
_MOST_MEANINGS = 64  # Chains of reassignments could otherwise double the set at every line.


@dataclass(eq=False)
class Scope:
    """A module, class or function body, with all that is ever bound to each of its names."""

    parent: "Scope | None" = None
    is_class: bool = False
    bindings: defaultdict[str, list["Binding"]] = field(default_factory=lambda: defaultdict(list))
    shared: set[str] = field(default_factory=set)  # Declared global or nonlocal.

    def owner(self, name: str) -> "Scope":
        """The scope that holds `name` for code in this one; the module, if none does."""
        scope = self
        while scope.parent is not None:
            visible = scope is self or not scope.is_class
            if visible and name in scope.bindings and name not in scope.shared:
                break
            scope = scope.parent
        return scope


@dataclass(frozen=True)
class Place:
    """Where a node stands."""

    scope: Scope
    inside: tuple[Definition, ...] = ()  # The bodies around it, outermost first.
    script_only: bool = False  # Under `if __name__ == "__main__":`.


#: An imported dotted name, an assigned expression, a definition, or None for an unknown value.
Binding = str | ast.expr | Definition | None


class Names:
    """Every node of a module with its place, and the meanings of its expressions."""

    def __init__(self, module: ast.Module) -> None:
        self.places: dict[ast.AST, Place] = dict(_walk(module))
        self._top = self.places[module].scope
        self._wildcards: list[str] = []
        self._meanings: dict[tuple[Scope, str], frozenset[str]] = {}
        for node, place in self.places.items():
            if isinstance(node, ast.Global | ast.Nonlocal):
                place.scope.shared.update(node.names)
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                self._wildcards.append(node.module or "")
            for name, value in _bindings(node):
                scope = self._top if name in place.scope.shared else place.scope
                scope.bindings[name].append(value)

    def definitions(self, node: ast.Name) -> list[Definition]:
        """The functions and classes of this file that a name may stand for."""
        bound = self.places[node].scope.owner(node.id).bindings.get(node.id, [])
        return [value for value in bound if isinstance(value, Definition)]

    def resolve(self, node: ast.AST) -> frozenset[str]:
        """The dotted names that an expression may stand for: none, if it comes from no import."""
        if member := member_access(node):
            base, name = member
            return frozenset(f"{path}.{name}" for path in self.resolve(base))
        match node:
            case ast.Name(id=name):
                return self._resolve_name(self.places[node].scope.owner(name), name)
            case ast.Call(func=function) if self.resolve(function) & _EXTENSION_LOADERS:
                return frozenset({"extension"})
        return frozenset()

    def _resolve_name(self, scope: Scope, name: str) -> frozenset[str]:
        if name not in scope.bindings:
            built_in = ["builtins"] if name in (*vars(builtins), "__builtins__") else []
            return frozenset(f"{module}.{name}" for module in self._wildcards + built_in)
        if (scope, name) not in self._meanings:
            self._meanings[scope, name] = frozenset()  # Ends the recursion of `x = x.y`.
            paths: set[str] = set()
            for value in scope.bindings[name]:
                if isinstance(value, str):
                    paths.add(value)
                elif isinstance(value, ast.expr):
                    paths |= self.resolve(value)
            self._meanings[scope, name] = frozenset(sorted(paths)[:_MOST_MEANINGS])
        return self._meanings[scope, name]


def member_access(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The object and name in `x.name`, `getattr(x, "name")` and their like."""
    match node:
        case ast.Attribute(value=base, attr=name):
            return base, name
        case (
            ast.Call(func=ast.Name(id="getattr"), args=[base, key, *_])
            | ast.Subscript(value=ast.Attribute(value=base, attr="__dict__"), slice=key)
            | ast.Subscript(value=ast.Call(func=ast.Name(id="vars"), args=[base]), slice=key)
        ) if (text := constant_text(key)) is not None:
            return base, text
    return None


def constant_text(node: ast.expr) -> str | None:
    """The value of a string literal, or of a sum of them."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            head, tail = constant_text(left), constant_text(right)
            return None if head is None or tail is None else head + tail
    return None


def imports(node: ast.AST) -> Iterator[tuple[str, str]]:
    """For each item of an import statement, the name that it binds and its full dotted name."""
    if isinstance(node, ast.Import):
        for item in node.names:
            yield item.asname or item.name.partition(".")[0], item.name
    elif isinstance(node, ast.ImportFrom):
        for item in node.names:
            yield item.asname or item.name, f"{'.' * node.level}{node.module or ''}.{item.name}"


def _bindings(node: ast.AST) -> Iterator[tuple[str, Binding]]:
    match node:
        case ast.Import(names=items):
            for item in items:
                root = item.name.partition(".")[0]
                yield (item.asname, item.name) if item.asname else (root, root)
        case ast.ImportFrom():
            yield from imports(node)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name, node
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _assignments(target, value)
        case ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
            yield from _assignments(node.target, node.value)
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            yield name, None


def _assignments(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, Binding]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _assignments(*pair)


def _walk(module: ast.Module) -> Iterator[tuple[ast.AST, Place]]:
    """Nodes in source order. Decorators and default values belong to the code around a function."""
    pending: list[tuple[ast.AST, Place]] = [(module, Place(Scope()))]
    while pending:
        node, place = pending.pop()
        yield node, place
        body: set[ast.AST] = set()
        inner = place
        if isinstance(node, Definition | ast.Lambda):
            scope = Scope(place.scope, is_class=isinstance(node, ast.ClassDef))
            if isinstance(node, ast.Lambda):
                body, inner = {node.body}, Place(scope, place.inside, place.script_only)
            else:
                body, inner = {*node.body}, Place(scope, (*place.inside, node), place.script_only)
        elif isinstance(node, ast.If) and _is_script_test(node.test):
            body, inner = {*node.body}, Place(place.scope, place.inside, script_only=True)
        children: list[tuple[ast.AST, Place]] = []
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.arguments):
                children += [
                    (part, inner if isinstance(part, ast.arg) else place)
                    for part in ast.iter_child_nodes(child)
                ]
            else:
                children.append((child, inner if child in body else place))
        pending += reversed(children)


def _is_script_test(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")
