"""Imports point down the table of layers, or stay within a row without a cycle."""

import ast
import collections
import graphlib
from pathlib import Path

import rnnprims
from tests.support import isolation

PACKAGE = Path(rnnprims.__file__).parent
# From the top. A package stands for those of its modules that are not named themselves.
LAYERS = [
    ["__main__", "cli"],
    ["__init__", "_pickles"],
    ["importers"],
    ["keras"],
    ["torch", "jax", "onnx"],
    ["network"],
    ["primitive"],
    ["hosts"],
    ["cpu", "cuda"],
    ["engine"],
    ["jit"],
    ["weights"],
    ["conf"],
    ["cells"],
    ["runtime"],
    ["reference"],
]
EXTRAS = {
    "torch",
    "jax",
    "tensorflow",
    "onnx",
    "onnxruntime",
    "keras",
    "numba_cuda",
    "cupy",
    "openvino",
    "tqdm",
}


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
    assert not {(name, other) for name, other in EDGES if row_of(other) < row_of(name)}


def test_no_imports_form_a_cycle_even_inside_functions():
    graph = {name: set(imports(ast.walk(tree))) for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_few_modules_are_loose_and_no_two_classes_share_a_name():
    assert len(list(PACKAGE.glob("*.py"))) <= 6
    classes = [n for tree in SOURCES.values() for n in tree.body if isinstance(n, ast.ClassDef)]
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    # A drop-in has the name of its original, and a network that of its cell.
    assert {name for name, count in counts.items() if count > 1} == {"LSTM", "GRU", "RNN"}


def test_the_engines_never_import_each_other():
    assert {"cpu", "cuda"} not in [{name.partition(".")[0] for name in edge} for edge in EDGES]


def test_only_hosts_and_the_choice_of_engine_see_inside_an_engine():
    inside = {"cpu", "cuda", "jit"}
    outsiders = {name for name, other in EDGES if other.partition(".")[0] in inside}
    assert {name.partition(".")[0] for name in outsiders - {"primitive.engines"}} == {
        *inside,
        "hosts",
    }


def test_no_engine_and_no_conf_names_an_input_of_some_cell():
    for folder in ("conf", "cpu", "cuda", "hosts"):
        assert not [p for p in (PACKAGE / folder).rglob("*.py") if "attention" in p.read_text()]


def test_the_reference_shares_nothing():
    assert not [other for name, other in EDGES if name == "reference"]


def test_on_the_cpu_only_codegen_touches_llvm_ir():
    for name, tree in SOURCES.items():
        if name.startswith(("cpu", "hosts")) and not name.startswith("cpu.codegen"):
            modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
            assert not [module for module in modules if module == "llvmlite"], name


def test_importing_loads_no_compiler_and_a_warm_start_loads_neither_numba_nor_an_extra():
    rnnprims.LSTM(1, 1)([[0]])  # which leaves its kernels in the cache
    code = """if True:
        import sys, rnnprims
        print(*sys.modules)
        rnnprims.LSTM(1, 1)([[0]])
        print(*sys.modules)
    """
    imported, ran = (
        set(line.split()) for line in isolation.finish(isolation.start("-c", code)).splitlines()
    )
    assert not imported & {"numba", "llvmlite.binding", "scipy", *EXTRAS}
    assert "llvmlite.binding" in ran
    assert not ran & {"numba", *EXTRAS}
