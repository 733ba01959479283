"""What each recurrent node of a model costs in plain ONNX Runtime, by that one's own profiler."""

import collections
import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime

from rnnprims.cli.onnx_inputs import Feeds
from rnnprims.onnx.importer import find_nodes
from rnnprims.onnx.model import ModelFile, Source
from rnnprims.onnx.session import PROVIDERS, serialized

_RUNS = 5  # of which the fastest counts
_MARK = "rnnprims_node_{}_"  # ONNX Runtime adds to the names of the nodes that it moves
_CONTAINERS = ("If", "Loop", "Scan", "SequenceMap")  # whose time is that of the nodes in them


class NodeCost(NamedTuple):
    share: float  # of the time in all nodes
    x_shape: tuple[int, ...]  # the last, if it is in a loop


def profile(
    model: Source, feeds: Feeds, options: onnxruntime.SessionOptions
) -> dict[int, NodeCost]:
    """The nodes that ran, by their positions in `recurrent_nodes`."""
    file = ModelFile(model, copy=True)
    for position, node in enumerate(node for nodes in find_nodes(file) for node in nodes):
        node.proto.name = _MARK.format(position)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(serialized(file, options), options, PROVIDERS)
        for _ in range(_RUNS):
            session.run(None, feeds)
        return _costs(json.loads(Path(session.end_profiling()).read_text()))


def _costs(events: list[dict[str, Any]]) -> dict[int, NodeCost]:
    run = min((e for e in events if e["name"] == "model_run"), key=lambda e: e["dur"])
    times: collections.Counter[int | None] = collections.Counter()
    shapes = {}
    for event in events:
        is_within = 0 <= event["ts"] - run["ts"] <= run["dur"]
        if (
            is_within
            and event["name"].endswith("_kernel_time")
            and event["args"]["op_name"] not in _CONTAINERS
        ):
            mark = re.search(_MARK.format(r"(\d+)") + "_kernel_time$", event["name"])
            times[mark and int(mark[1])] += event["dur"]
            if mark:
                (shapes[int(mark[1])],) = event["args"]["input_type_shape"][0].values()
    total = max(times.total(), 1)
    return {index: NodeCost(times[index] / total, tuple(shape)) for index, shape in shapes.items()}
