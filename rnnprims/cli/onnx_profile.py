"""What each recurrent node of a model costs in plain ONNX Runtime, by that one's own profiler."""

import collections
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnxruntime

from rnnprims.onnx.graph import Node
from rnnprims.onnx.handover import handed_over
from rnnprims.onnx.importer import find_nodes
from rnnprims.onnx.model import ModelFile
from rnnprims.onnx.session import PROVIDERS

Feeds: TypeAlias = dict[str, np.ndarray]

_MARK = "rnnprims_{}_{}_"  # ONNX Runtime adds to the names of the nodes that it moves
_CONTAINERS = ("If", "Loop", "Scan", "SequenceMap")  # whose time is that of the nodes in them


class NodeCost(NamedTuple):
    """Sizes are those of its last run, if it is in a loop."""

    share: float  # of the time in all nodes
    steps: int
    batch: int
    longest: int  # of its `sequence_lens`, or else `steps`


# The time of each run, and the nodes that ran, by their positions in `recurrent_nodes`.
Runs: TypeAlias = list[tuple[int, dict[int, NodeCost]]]


def profile(
    model: Path | bytes, inputs: Iterable[Feeds], options: onnxruntime.SessionOptions
) -> Runs:
    """A run on each of the inputs."""
    file = ModelFile(model)
    for position, node in enumerate(find_nodes(file)):
        node.proto.name = _MARK.format("node", position)
        _show_lengths(node)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        with handed_over(file, options) as loaded:
            session = onnxruntime.InferenceSession(*loaded, PROVIDERS)
        for feeds in inputs:
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [(run["dur"], _costs(events, run)) for run in events if run["name"] == "model_run"]


def node_costs(
    model: Path | bytes, feeds: Feeds, options: onnxruntime.SessionOptions
) -> dict[int, NodeCost]:
    """In the fastest of some runs."""
    return min(profile(model, [feeds] * 5, options), key=lambda run: run[0])[1]


def _show_lengths(node: Node) -> None:
    """A profile has shapes but no values. So the node gets a tensor as long as its longest row."""
    make, mark = onnx.helper.make_node, node.proto.name
    if any(lengths := node.proto.input[4:5]):
        most, size, name = (mark.replace("node", word) for word in ("most", "size", "longest"))
        node.graph.node.extend([
            make("ReduceMax", lengths, [most], most),
            make("Cast", [most], [size], size, to=onnx.TensorProto.INT64),
            make("Tile", [size, size], [name], name),
        ])  # fmt: skip


def _costs(events: list[dict[str, Any]], run: dict[str, Any]) -> dict[int, NodeCost]:
    times: collections.Counter[int | None] = collections.Counter()
    sizes, longest = {}, {}
    for event in events:
        is_within = 0 <= event["ts"] - run["ts"] < run["dur"]
        if (
            is_within
            and event["name"].endswith("_kernel_time")
            and (facts := event["args"])["op_name"] not in _CONTAINERS
        ):
            mark = re.search(_MARK.format("([a-z]+)", r"(\d+)") + "_kernel_time$", event["name"])
            if not mark:
                times[None] += event["dur"]
            elif mark[1] == "node":  # ONNX Runtime runs none that is batch-first
                times[int(mark[2])] += event["dur"]
                ((steps, batch, _),) = facts["input_type_shape"][0].values()
                sizes[int(mark[2])] = steps, batch
            elif mark[1] == "longest":
                longest[int(mark[2])] = int(facts["output_size"]) // 8
    total = max(times.total(), 1)
    return {i: NodeCost(times[i] / total, t, n, longest.get(i, t)) for i, (t, n) in sizes.items()}
