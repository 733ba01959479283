"""silero-vad's model for whole recordings, cut in three around its LSTM."""

import io

import numpy as np
import onnx
import onnx.utils

import rnnprims as rp
from tests.support import examples
from tests.support.onnx_models import run_in_onnx_runtime

voice_activity = examples.load("voice_activity")


def sample_frames():
    return voice_activity.read_frames(io.BytesIO(voice_activity.sample_file()))


class Parts:
    def __init__(self):
        model = onnx.load_from_string(voice_activity.model_file("silero_vad_16k_sequence.onnx"))
        (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
        self.lstm, self._y = rp.from_onnx(model), node.output[0]
        cut = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model
        self._encoder = cut(["input"], node.input[:1])
        self._decoder = cut([self._y], [model.graph.output[0].name])

    def features(self, frames):
        """The LSTM's x."""
        return run_in_onnx_runtime(self._encoder, {"input": np.ascontiguousarray(frames)})[0]

    def probabilities(self, y):
        return run_in_onnx_runtime(self._decoder, {self._y: y[:, None]})[0]
