"""OpenVINO's CPU plugin in float32, which is oneDNN's RNN primitive with packed weights."""

from functools import cache

import openvino

from perf.peers import onnx_graph
from perf.problem import Problem
from perf.timing import Contender

_core = cache(openvino.Core)


def inference(problem: Problem, threads: int) -> list[Contender]:
    shape = problem.shape
    model, feed = onnx_graph.build(problem)
    compiled = _core().compile_model(
        _core().read_model(model.SerializeToString()),
        "CPU",
        {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
        },
    )
    # oneDNN takes no lengths, so only ragged input has a reason to become a loop over cells.
    kinds = {
        op.get_rt_info()["layerType"].astype(str) for op in compiled.get_runtime_model().get_ops()
    }
    looped = "TensorIterator" in kinds
    if not shape.ragged and (looped or "RNNSeq" not in kinds):
        raise RuntimeError(f"{shape.name}: expected OpenVINO's RNNSeq, found {sorted(kinds)}")

    # The inputs are shared and bound once: passing them to `infer` costs more than a small network.
    request = compiled.create_infer_request()
    for name, array in feed.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    return [
        Contender(
            request.infer,
            lambda outputs: onnx_graph.read(shape, outputs.to_tuple()),
            form="loop over cells" if looped else "sequence op",
        )
    ]
