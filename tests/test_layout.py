"""Imports run one way."""

import ast

from builds import ROOT

LAYERS = [
    {"errors", "files", "distributed"},
    {"plots", "ops"},
    {"data"},
    {"models"},
    {"heads"},
    {"evaluation"},
    {"api", "training"},
    {"comparison", "info"},
    {"commands", "cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_each_part_imports_only_those_below_it():
    edges = {
        (path.relative_to(ROOT / "angaug").parts[0].removesuffix(".py"), name.split(".")[1])
        for path in ROOT.glob("angaug/**/*.py")
        for name in imported(path)
        if name.startswith("angaug.")
    }
    assert ("training", "heads") in edges
    assert [(a, b) for a, b in edges if a != b and HEIGHT[a] <= HEIGHT[b]] == []
