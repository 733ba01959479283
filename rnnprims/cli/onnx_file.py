"""The driver on an ONNX file: the whole model, or one node on the array in a .npy file."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rnnprims.cli.speed import forward_operations, measure_speed
from rnnprims.interop.importers import from_onnx
from rnnprims.onnx import recurrent_nodes
from rnnprims.onnx.model import ModelFile
from rnnprims.runtime import arrays


def survey(model: Path, source: Path | None, seconds: float) -> None:
    """Lists the nodes, and times the model. With no `source` of inputs, the list is enough."""
    nodes = recurrent_nodes(model)
    if not nodes:
        raise ValueError(f"{model}: expected an RNN, LSTM or GRU node, found none")
    for position, node in enumerate(nodes):
        print(f"{position}: {node}", flush=True)
    try:
        from rnnprims.cli.onnx_model import compare

        compare(model, source, seconds)
    except BrokenPipeError:
        raise
    except (ImportError, OSError, ValueError) as error:
        if source is not None:
            raise
        warnings.warn(f"the model was not timed: {error}", stacklevel=1)


def check_target(target: Path, model: Path, sources: Sequence[Path]) -> None:
    """It must be no input, by any name or link. A model's external data lies beside the model or,
    in a download cache, beside what that links to."""
    file, inputs = ModelFile(model), dict.fromkeys(sources, "--input") | {model: "the model"}
    sparse = [t for each in file.graph.sparse_initializer for t in (each.values, each.indices)]
    for entry in (entry for t in (*file.tensors(), *sparse) for entry in t.external_data):
        for folder in {model.parent, model.resolve().parent} if entry.key == "location" else ():
            inputs[folder / entry.value] = "the model's external data"
    for path, what in inputs.items():
        if os.path.exists(target) and os.path.exists(path) and target.samefile(path):
            raise ValueError(f"--output: expected a file of its own, found {what}, {path}")


def run_node(
    model: Path, node: str | None, source: Path, target: Path | None, seconds: float
) -> None:
    """`node` is a name or a position. y goes to `target`, if there is one."""
    network = from_onnx(model, _name_or_position(model, node))
    x = arrays.convert(str(source), _read_array(source), np.dtype(network.desc.dtype))
    print(f"network  {network}", flush=True)
    try:
        y, _ = network(x)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    print(f"output   {y.dtype} {y.shape}, from {x.shape}")
    if target is not None:
        with target.open("wb") as file:  # given a path, NumPy would add a suffix
            np.save(file, y)
        print(f"saved    {target}")
    operations = forward_operations(network.desc, math.prod(x.shape[:-1]))
    print(f"speed    {measure_speed(lambda: network(x), operations, seconds)}")


def _name_or_position(model: Path, node: str | None) -> str | int | None:
    """Exporters also use numbers as names. A number is a position wherever it can be one."""
    positions = map(str, range(len(recurrent_nodes(model))))
    return int(node) if node is not None and node in positions else node


def _read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged header can raise whatever Python's parser does
            raise ValueError(f"{path}: expected an array in .npy format: {error}") from error
