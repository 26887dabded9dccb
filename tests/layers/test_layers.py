"""Python's imports point down: no part uses a later layer, and no command uses one beside it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python" / "tilewright"
OPERATIONS = 3  # Every part that is not listed, the integrations included.
LAYERS = {
    **dict.fromkeys(("_files", "_type_names"), 0),
    "_tuning": 1,
    "_native": 2,
    "testing": 4,
    "_measuring": 5,
    "stress": 6,
    **dict.fromkeys(("bench", "tune", "judge", "checkup"), 7),
    "cli": 8,
    "__main__": 9,
}
FILES = {path.stem: sorted(path.rglob("*.py")) or [path] for path in PACKAGE.iterdir()}
PARTS = sorted(part for part, files in FILES.items() if files[0].suffix == ".py")


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "tilewright" and part in PARTS:
                    yield part


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    own = LAYERS.get(part, OPERATIONS)
    highest = own if own == OPERATIONS else own - 1
    used = {other for file in FILES[part] for other in imported_parts(file)} - {part}
    assert {other for other in used if LAYERS.get(other, OPERATIONS) > highest} == set()
