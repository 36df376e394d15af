"""Structural rules of the source. Every import counts, also inside a function or under `TYPE_CHECKING`."""

import ast
import graphlib
import re
from collections import defaultdict

import pytest
from harness import ROOT

SOURCE = ROOT / "src" / "fulmen"
# A package may import only from later tiers.
TIERS = [
    {"__main__"},
    {"cli"},
    {"callbacks", "distributed"},
    {"analysis"},
    {"config"},
    {"algorithms", "data"},
    {"context"},
    {"protocol"},
    {"batches"},
    {"nn", "envs", "buffers"},
    {"compilation"},
    {"optim"},
    {"runtime"},
    {"spaces"},
    {"settings", "env_references", "import_paths", "seeds"},
    {"functional", "errors"},
    {"__init__"},  # it imports the public names lazily
]
TIER_INDICES = {package: index for index, packages in enumerate(TIERS) for package in packages}


def get_module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def get_package_name(module):
    """Return the child of `fulmen` that contains `module`."""
    return [*module.split("."), "__init__"][1]


def iterate_imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"relative import: {ast.unparse(node)}"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


SOURCES = {get_module_name(path): path.read_text() for path in sorted(SOURCE.rglob("*.py"))}
TREES = {module: ast.parse(source) for module, source in SOURCES.items()}
IMPORTED_NAMES = [(module, name) for module, tree in TREES.items() for name in iterate_imported_names(tree)]
INTERNAL_IMPORTS = {
    (module, name if name in SOURCES else name.rpartition(".")[0])
    for module, name in IMPORTED_NAMES
    if name.partition(".")[0] == "fulmen"
}


def find_importers(pattern):
    return {module for module, name in IMPORTED_NAMES if re.match(pattern, name)}


@pytest.mark.parametrize("depth", [2, 3, None], ids=["packages", "subpackages", "modules"])
def test_imports_have_no_cycle(depth):
    dependencies = defaultdict(set)
    for edge in INTERNAL_IMPORTS:
        importer, imported = (".".join(module.split(".")[:depth]) for module in edge)
        if importer != imported:
            dependencies[importer].add(imported)
    graphlib.TopologicalSorter(dependencies).prepare()  # raises CycleError, which lists the cycle


def test_packages_import_only_from_later_tiers():
    violations = []
    for edge in sorted(INTERNAL_IMPORTS):
        importer, imported = map(get_package_name, edge)
        if importer != imported and TIER_INDICES[imported] <= TIER_INDICES[importer]:
            violations.append(edge)
    assert violations == []


def test_data_and_algorithms_do_not_import_each_other():
    assert [edge for edge in INTERNAL_IMPORTS if set(map(get_package_name, edge)) == {"data", "algorithms"}] == []


def test_only_the_command_line_imports_hydra():
    assert set(map(get_package_name, find_importers(r"(hydra|omegaconf)\b"))) == {"cli"}


def test_the_source_uses_no_mock_exec_or_eval():
    assert find_importers(r"(unittest|mock)\b") == set()
    for module, tree in TREES.items():
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        assert not names & {"exec", "eval"}, module


@pytest.mark.parametrize(
    ("pattern", "expected_modules"),
    [
        (
            r"\b(dist|distributed|strategy)\.(all_\w+|broadcast\w*|reduce\w*|barrier|i?send|i?recv)\(|sync_dist",
            ["runtime.ranks"],
        ),
        (
            r"torch\.(compiler\.|utils\.)?_[a-z]",
            [
                f"compilation.{name}"
                for name in ("activations", "capture", "fusion", "inductor", "loops", "tracing", "write_log")
            ],
        ),
        (r"fit_loop|trainer\._", ["runtime.lightning"]),
    ],
    ids=["collectives", "private torch API", "private Lightning API"],
)
def test_collectives_and_private_apis_are_confined(pattern, expected_modules):
    modules = [module.removeprefix("fulmen.") for module, source in SOURCES.items() if re.search(pattern, source)]
    assert modules == expected_modules
