"""The shape of the source tree, read from the source itself: imports point one way, and a class name is used once."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BENCHMARK_DATA = ROOT / "benchmarks" / ".work"  # It holds a copy of an earlier release.
PACKAGES = {"cellfeed": "client", "cellfeed_server": "server", "cellfeed_proto": "proto"}
# A folder may import those before it in its list, directly or through other modules, and none after it.
LAYERS = {
    "cellfeed": ["_transport", "_steps", "_batch", "_epochs", "integrations", "_cli"],
    "cellfeed_server": ["config", "sources", "plan", "store", "catalog", "dataset", "query", "checks", "service"],
    "cellfeed_proto": ["v1", "rowcodec"],
}


def parsed(folder):
    tops = [path for path in (ROOT / folder).iterdir() if path != BENCHMARK_DATA]
    paths = sorted(path for top in tops for path in [top, *top.rglob("*.py")] if path.suffix == ".py")
    return {path: ast.parse(path.read_text()) for path in paths if not path.stem.endswith("_pb2")}


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree, by the parts of its name. A package's own module ends in `__init__`."""
    return {
        path.relative_to(ROOT / top).with_suffix("").parts: tree
        for package, top in PACKAGES.items()
        for path, tree in parsed(f"{top}/{package}").items()
    }


@pytest.fixture(scope="module")
def imports(modules):
    """Every (importer, imported) pair within the three packages, wherever in a file the import stands."""
    pairs = set()
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{'.'.join(module)} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [tuple((prefix + alias.name).split(".")) for alias in node.names]
                pairs |= {(module, module_of(name, modules)) for name in names if name[0] in PACKAGES}
    return pairs


def module_of(name, modules):
    """The module that a dotted name is, or is defined in."""
    for candidate in (name, (*name, "__init__")):
        if candidate in modules:
            return candidate
    return module_of(name[:-1], modules)


def graph_of(folder, imports):
    """What each file or folder directly inside `folder` imports of the others."""
    graph, depth = defaultdict(set), len(folder)
    for importer, imported in imports:
        if importer[:depth] == imported[:depth] == folder and importer[depth] != imported[depth]:
            graph[importer[depth]].add(imported[depth])
    return graph


def reachable(graph, start):
    found = [start]
    for name in found:
        found += graph[name] - set(found)
    return set(found)


def test_the_client_and_the_server_import_only_the_shared_package(imports):
    assert graph_of((), imports) == {"cellfeed": {"cellfeed_proto"}, "cellfeed_server": {"cellfeed_proto"}}


def test_no_folder_is_in_an_import_cycle(modules, imports):
    for parent in sorted({module[:-2] for module in modules}):
        TopologicalSorter(graph_of(parent, imports)).prepare()  # Its CycleError names the cycle.


def test_no_module_is_in_an_import_cycle(imports):
    graph = defaultdict(set)
    for importer, imported in imports:
        graph[importer] |= {imported} - {importer}
    TopologicalSorter(graph).prepare()


def test_no_class_skips_the_constructor_of_its_parent(modules):
    classes = {
        node.name: node for tree in modules.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    }

    def constructor(node):
        return next((item for item in node.body if getattr(item, "name", "") == "__init__"), None)

    def inherits_one(node):
        parents = [classes[name] for name in map(ast.unparse, node.bases) if name in classes]
        return any(constructor(parent) or inherits_one(parent) for parent in parents)

    heirs = [node for node in classes.values() if constructor(node) and inherits_one(node)]
    assert heirs
    assert [node.name for node in heirs if "super().__init__(" not in ast.unparse(constructor(node))] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_one_way(package, modules, imports):
    layers, graph = LAYERS[package], graph_of((package,), imports)
    assert sorted(layers) == sorted({module[1] for module in modules if module[0] == package and len(module) > 2})
    for place, layer in enumerate(layers):
        later = reachable(graph, layer) & set(layers[place + 1 :])
        assert not later, f"{package}.{layer} imports {sorted(later)}"


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for folder in (*PACKAGES.values(), "benchmarks", "examples", "tests"):
        for path, tree in parsed(folder).items():
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
