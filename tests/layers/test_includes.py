"""C++ includes point down, form no cycle, and keep Hopper out of what other GPUs run."""

import posixpath
import re
from pathlib import Path, PurePosixPath

import networkx
import pytest

ROOT = Path(__file__).parents[2]
LAYERS = {
    "tilewright": 0,  # The public headers.
    "core": 1,
    **dict.fromkeys(("cpu", "cuda"), 2),
    "dispatch": 3,
    "ops": 4,
    **dict.fromkeys(("api", "tune", "selftest"), 5),
    "python": 6,
}
# The text of each file, by the name under which it is included.
SOURCES = {
    path.relative_to(base).as_posix(): path.read_text(encoding="utf-8")
    for base in (ROOT / "include", ROOT / "src")
    for path in sorted(base.rglob("*"))
    if path.suffix in (".h", ".cuh", ".cpp", ".cu")
}


def includes(sources):
    """A graph with an edge from each file to each of ours that it includes."""
    graph = networkx.DiGraph()
    graph.add_nodes_from(sources)
    for file, text in sources.items():
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(file), name))
            graph.add_edges_from((file, each) for each in (beside, name) if each in sources)
    return graph


def layer(file):
    return LAYERS[file.partition("/")[0]]


def upward_includes(sources):
    return [f"{a} includes {b}" for a, b in includes(sources).edges if layer(a) < layer(b)]


def cycles(sources, group_of):
    """For each cycle between groups of files, the includes that form it."""
    groups = networkx.DiGraph()
    for a, b in includes(sources).edges:
        if group_of(a) != group_of(b):
            groups.add_edge(group_of(a), group_of(b), cause=f"{a} includes {b}")
    return [
        "; ".join(groups.edges[edge]["cause"] for edge in networkx.utils.pairwise(cycle, True))
        for cycle in networkx.simple_cycles(groups)
    ]


def cycles_of_folders(sources):
    return cycles(sources, posixpath.dirname)


def cycles_of_parts(sources):
    """A part is an operation or a top folder, with all the folders inside it."""
    return cycles(sources, lambda file: re.match(r"(ops/)?[^/]+", file)[0])


def operations_named_below(sources):
    folders = {match[0] for file in sources if (match := re.match(r"ops/\w+(?=/)", file))}
    return [
        f"{file} names {folder}"
        for file, text in sources.items()
        for folder in sorted(folders & set(re.findall(r"\bops/\w+", text)))
        if layer(file) < LAYERS["ops"]
    ]


def hopper_in_portable_code(sources):
    """Directly, or through other headers."""
    graph = includes(sources)
    return [
        " includes ".join(chain)
        for file in sources
        if file.startswith("ops/")
        if {"schedule", "portable"} & set(PurePosixPath(file).with_suffix("").parts[2:3])
        for other, chain in networkx.single_source_shortest_path(graph, file).items()
        if "/hopper/" in other
    ]


# Each rule, with trees that break it. A tree says what each of its files includes.
BREACHES = {
    upward_includes: [
        {"tilewright/gemm.h": "core/floats.h"},
        {"core/a.h": "cuda/b.h"},
        {"cuda/tile/a.cuh": "../../dispatch/b.h", "dispatch/b.h": "vector"},
        {"ops/gemm/a.h": "tune/b.h"},
        {"api/a.cpp": "python/b.h"},
    ],
    cycles_of_folders: [
        {"cuda/tile/a.h": "cuda/ptx/b.h", "cuda/ptx/c.h": "cuda/tile/d.h"},
        {"ops/gemm/op.h": "ops/gemm/cpu/a.h", "ops/gemm/cpu/b.h": "ops/gemm/problem.h"},
    ],
    cycles_of_parts: [
        {"ops/moe/cpu/a.h": "ops/gemm/op.h", "ops/gemm/cpu/b.h": "ops/moe/op.h"},
        {"cpu/simd/a.h": "cuda/b.h", "cuda/tile/c.h": "cpu/d.h"},
    ],
    operations_named_below: [{"dispatch/a.h": "ops/gemm/op.h"}],
    hopper_in_portable_code: [
        {"ops/gemm/schedule/a.h": "ops/gemm/hopper/b.h"},
        {"ops/gemm/portable/a.cu": "ops/gemm/b.h", "ops/gemm/b.h": "ops/gemm/hopper/c.h"},
        {"ops/merge/portable.cu": "ops/attention/hopper/a.h"},
    ],
}


@pytest.mark.parametrize("rule", BREACHES)
def test_the_tree_keeps_the_rule(rule):
    assert includes(SOURCES).number_of_edges() > len(SOURCES)
    if breaches := rule(SOURCES):
        pytest.fail("\n".join(breaches), pytrace=False)


@pytest.mark.parametrize(("rule", "tree"), [(r, tree) for r in BREACHES for tree in BREACHES[r]])
def test_a_breach_is_found(rule, tree):
    sources = {name: "" for name in tree.values() if name.partition("/")[0] in LAYERS}
    assert rule(sources | dict.fromkeys(tree, "")) == []
    assert rule(sources | {file: f'#include "{name}"' for file, name in tree.items()})
