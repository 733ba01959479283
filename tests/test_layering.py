"""Imports point down the table of layers, or stay within a row without a cycle."""

import ast
import graphlib
from pathlib import Path

import rnnprims
from tests.support import isolation

PACKAGE = Path(rnnprims.__file__).parent
# From the top. A package stands for those of its modules that are not named themselves.
LAYERS = [
    ["__main__", "cli"],
    ["__init__", "_pickles"],
    ["torch", "onnx", "interop"],
    ["network"],
    ["primitive"],
    ["cpu", "cuda"],
    ["engine"],
    ["weights"],
    ["conf"],
    ["cells"],
    ["runtime"],
    ["reference"],
]
# The choice of an engine by name, inside a function.
UPWARD = {("engine", "cpu.engine"), ("engine", "cuda")}
UPWARD |= {(f"runtime.{name}", "conf.target") for name in ("cache", "memory", "parallelism")}
EXTRAS = {"torch", "onnx", "onnxruntime", "keras", "numba_cuda", "cupy", "openvino", "tqdm"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports(nodes):
    """The package's modules that these statements import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, _, name in (name.partition(".") for name in names):
            if package == "rnnprims":
                yield name if name in SOURCES else name.rpartition(".")[0] or "__init__"


EDGES = {(name, other) for name, tree in SOURCES.items() for other in imports(ast.walk(tree))}


def row_of(name):
    rows = {entry: row for row, entries in enumerate(LAYERS) for entry in entries}
    while name not in rows:
        assert "." in name, f"{name} is not in the table of layers"
        name = name.rpartition(".")[0]
    return rows[name]


def test_imports_point_down():
    assert {row_of(name) for name in SOURCES} == set(range(len(LAYERS)))
    assert {(name, other) for name, other in EDGES if row_of(other) < row_of(name)} == UPWARD


def test_no_modules_import_each_other_when_they_are_loaded():
    graph = {name: set(imports(tree.body)) for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_engines_never_import_each_other():
    assert {"cpu", "cuda"} not in [{name.partition(".")[0] for name in edge} for edge in EDGES]


def test_the_reference_shares_nothing():
    assert not [other for name, other in EDGES if name == "reference"]


def test_on_the_cpu_only_codegen_touches_llvm_ir():
    for name, tree in SOURCES.items():
        if name.startswith("cpu") and not name.startswith("cpu.codegen"):
            modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
            assert not [module for module in modules if module.startswith("llvmlite")], name


def test_importing_loads_no_compiler_and_running_loads_no_extra():
    code = """if True:
        import sys, rnnprims
        print(*sys.modules)
        rnnprims.LSTM(1, 1)([[0]])
        print(*sys.modules)
    """
    imported, ran = (
        set(line.split()) for line in isolation.finish(isolation.start("-c", code)).splitlines()
    )
    assert not imported & {"numba", "llvmlite", "scipy", *EXTRAS}
    assert "numba" in ran
    assert not ran & (EXTRAS - {"numba_cuda"})  # which hooks itself into Numba, if it is installed
