"""ONNX Runtime's session, with the recurrent nodes on our kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import onnxruntime

from rnnprims.conf.desc import INTEGER_DTYPES, NARROW_DTYPES
from rnnprims.hosts.onnx_runtime import registration
from rnnprims.hosts.onnx_runtime.kernel import NodeKernel
from rnnprims.hosts.onnx_runtime.schema import MADE_UP
from rnnprims.onnx import placement, settings
from rnnprims.onnx.handover import handed_over
from rnnprims.onnx.importer import RecurrentNode
from rnnprims.onnx.model import ExpansionError, ModelFile, Source
from rnnprims.onnx.placement import NodePlacement
from rnnprims.onnx.precision import NodeCall
from rnnprims.runtime import options
from rnnprims.runtime.hints import DType

PROVIDERS = [settings.CPU]
Providers: TypeAlias = Sequence[str | tuple[str, dict[str, object]]]
_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


class InferenceSession(onnxruntime.InferenceSession):
    """An `onnxruntime.InferenceSession` whose RNN, LSTM, GRU and LinearAttention nodes run on
    rnnprims.

    It takes ONNX Runtime's arguments, and `run` and its other methods are ONNX Runtime's. A node
    that we cannot run stays with ONNX Runtime, as all do where our operator cannot load: see
    `placements`. Any number of threads may run it at once. Its weights are freed with its last
    reference.

    Args:
        model: a path, the bytes of a file, or an `onnx.ModelProto`, which is left as it is.
        sess_options: an `onnxruntime.SessionOptions`, which still serves other sessions.
        providers: if one that is available comes before the CPU's, no node is ours.
        provider_options: a dict for each provider.
        dtype: "int8", "int16", "float16" or "bfloat16", for the weights of the recurrent nodes.
            By default they stay as the model has them.
        sample: inputs of the model, as for `run`, with an integer `dtype`. Each node then gets the
            precision that `Network.quantize` chooses for what reaches it.
        path_or_bytes: ONNX Runtime's name for `model`.
        kwargs: ONNX Runtime's, such as `disabled_optimizers`.
    """

    _placements: tuple[NodePlacement, ...]
    _kernels: list[NodeKernel]

    def __init__(
        self,
        model: Source | None = None,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[str, object]] | None = None,
        *,
        dtype: DType | None = None,
        sample: Mapping[str, object] | None = None,
        path_or_bytes: Source | None = None,
        **kwargs: object,
    ) -> None:
        if model is not None and path_or_bytes is not None:
            raise TypeError("model: expected either it or path_or_bytes, found both")
        source: Any = path_or_bytes if model is None else model  # `ModelFile` checks it
        kind = onnxruntime.SessionOptions | None
        options.instance("sess_options", sess_options, kind, "an onnxruntime.SessionOptions")
        dtype = None if dtype is None else options.dtype_name("dtype", dtype, NARROW_DTYPES)
        options.instance("sample", sample, Mapping | None, "a dict of inputs")
        if sample is not None and dtype not in INTEGER_DTYPES:
            raise ValueError(f"sample: expected a dtype of int8 or int16 with it, found {dtype}")
        if unknown := [name for name in kwargs if name not in _KEYWORDS]:
            warnings.warn(f"{', '.join(unknown)}: unknown, passed to ONNX Runtime", stacklevel=2)
        self._source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        self._given_options, self._keywords = sess_options, kwargs
        self._dtype, self._sample = dtype, None if sample is None else dict(sample)
        self._open(providers, provider_options)

    @property
    def placements(self) -> tuple[NodePlacement, ...]:
        """Each recurrent node, with where it runs and why."""
        return self._placements

    def get_outputs(self) -> Sequence[onnxruntime.NodeArg]:
        """Each output's `name`, `type` and `shape`."""
        return [_without_made_up_names(output) for output in super().get_outputs()]

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[str, object]] | None = None,
    ) -> None:
        """Loads the model again for these providers, and places its nodes anew."""
        self._keywords = self._keywords | {"enable_fallback": self._enable_fallback}
        self._open(providers, provider_options)

    def _open(self, providers: Providers | None, provider_options: Any) -> None:
        """Ends as a plain session of ONNX Runtime's if no node becomes ours."""
        source, given = self._source, self._given_options
        arguments = {"providers": providers, "provider_options": provider_options} | self._keywords
        self._placements, self._kernels = (), []
        try:
            file = ModelFile(source)
            with file.blamed():
                nodes = placement.nodes_of(file)
        except (OSError, ValueError) as error:
            self._open_unread(error, arguments)
        else:
            if reason := nodes and self._obstacle(providers):
                self._placements = _left(nodes, reason)
            elif nodes:
                self._open_rewritten(file, nodes, arguments)
            if not self._kernels:
                super().__init__(source, given, **arguments)
        # As in ONNX Runtime's session, where other libraries look for the model.
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        left = "; ".join(str(place) for place in self._placements if not place.desc)
        if self._dtype and (left or not self._placements):
            unaffected = left or "a model with no RNN, LSTM or GRU node that we can read"
            warnings.warn(f"dtype: {self._dtype} does not apply to {unaffected}", stacklevel=3)

    def _obstacle(self, providers: Providers | None) -> str | None:
        """Why no node can be ours, if none can."""
        try:
            registration.register(default := onnxruntime.SessionOptions())
        except (ImportError, OSError) as error:
            return str(error)
        first = settings.provider_before_cpu(providers, self._given_options or default)
        return first and f"{first} comes first"

    def _open_unread(self, error: Exception, arguments: dict[str, Any]) -> None:
        """ONNX Runtime reads more than we do, such as its own .ort format."""
        if isinstance(error.__cause__, ExpansionError):
            raise error
        try:
            super().__init__(self._source, self._given_options, **arguments)
        except Exception as refusal:
            raise error from refusal

    def _open_rewritten(
        self, file: ModelFile, nodes: list[RecurrentNode], arguments: dict[str, Any]
    ) -> None:
        given = self._given_options or onnxruntime.SessionOptions()
        sampled = self._record_sample(given, arguments)
        self._placements, self._kernels = placement.place_nodes(file, given, self._dtype, sampled)
        if not self._kernels:
            return
        if given.optimized_model_filepath:  # that file must stand without our kernels
            _discard(onnxruntime.InferenceSession(self._source, given, **arguments))
        try:
            with handed_over(file, given) as (model, sess_options):
                super().__init__(model, sess_options, **arguments)
            if sess_options is not given:  # `get_session_options` shows none of our changes
                self._sess_options = settings.copy_of(given)
        except Exception as error:  # if the fault is the model's, the plain session raises it
            self._placements, self._kernels = _left(nodes, str(error)), []
        _raise_failure(self._kernels)

    def _record_sample(
        self, given: onnxruntime.SessionOptions, arguments: dict[str, Any]
    ) -> dict[int, list[NodeCall]]:
        """What reaches each node in floating point, by its position in `placements`."""
        if self._sample is None:
            return {}
        file = ModelFile(self._source)
        calls: dict[int, list[NodeCall]] = {}
        _, kernels = placement.place_nodes(file, given, None, {}, calls)
        if not kernels:
            return {}
        try:
            with handed_over(file, given) as (model, sess_options):
                session = onnxruntime.InferenceSession(model, sess_options, **arguments)
        except Exception:  # the same happens again, and is dealt with then
            return {}
        _raise_failure(kernels)
        try:
            session.run(None, self._sample)
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            raise ValueError(f"sample: {error}") from error
        finally:
            _discard(session)
        if not any(call["X"].size for noted in calls.values() for call in noted):
            raise ValueError("sample: expected inputs that reach a recurrent node, found none")
        return calls


def _left(nodes: list[RecurrentNode], reason: str) -> tuple[NodePlacement, ...]:
    return tuple(NodePlacement(node, None, reason) for node in nodes)


def _raise_failure(kernels: list[NodeKernel]) -> None:
    for kernel in kernels:
        if kernel.failure:
            raise vars(kernel).pop("failure")  # or it would hold the kernel in a cycle


def _discard(session: onnxruntime.InferenceSession) -> None:
    """Leaves no profile of a session that the user never sees."""
    if profile := session.end_profiling():
        os.remove(profile)


@dataclass(frozen=True, repr=False)
class _Output:
    """Stands for an `onnxruntime.NodeArg`, which Python cannot make."""

    name: str
    type: str
    shape: list[int | str | None]

    def __repr__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"


def _without_made_up_names(output: Any) -> Any:
    shape = [None if str(size).startswith(MADE_UP) else size for size in output.shape]
    return output if shape == output.shape else _Output(output.name, output.type, shape)
