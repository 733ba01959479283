"""What forward and backward primitives share."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar

from rnnprims.conf.call import Call
from rnnprims.engine import Entry, Request
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.primitive.engines import engine_class
from rnnprims.runtime import forks
from rnnprims.runtime.backend import Array
from rnnprims.runtime.lazy import remember
from rnnprims.weights.plain import PackedWeights


class Primitive:
    """A compiled forward or backward pass. Any number of threads may call it at once.

    Forward:
        primitive(packed, x, state=None, lengths=None, *, attention=None, batch_sizes=None,
                  resets=None, mask=None, return_sequence=True, seed=None, out=None,
                  state_out=None, workspace=None, scratchpad=None) -> Result
    Backward:
        primitive(packed, x, result, dy, dstate=None, wrt="both", accumulate=False, *,
                  gates=None, out=None, scratchpad=None) -> Gradients
    """

    _subclasses: ClassVar[dict[bool | None, type[Primitive]]] = {}

    def __init_subclass__(cls, is_fwd: bool | None = None) -> None:
        Primitive._subclasses[is_fwd] = cls

    def __new__(cls, pd: PrimitiveDesc) -> Any:
        if not isinstance(pd, PrimitiveDesc):
            raise TypeError(f"pd: expected a PrimitiveDesc, found {type(pd).__name__}")
        return super().__new__(Primitive._subclasses[pd.conf.is_fwd])

    @forks.prepares
    def __init__(self, pd: PrimitiveDesc) -> None:
        self._pd, self._layout = pd, pd.weights_layout
        self._verbose = os.environ.get("RNNPRIMS_VERBOSE", "0") not in ("", "0")
        self._entries: dict[Request, Entry] = {}
        engine = engine_class(pd.engine)
        engine.require("pd", pd.scratchpad_size + pd.workspace_size)
        self._engine = engine(pd.conf)

    @property
    def pd(self) -> PrimitiveDesc:
        return self._pd

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError  # __new__ always gives a subclass

    def __reduce__(self) -> tuple[Any, ...]:
        # The engine holds addresses, which mean nothing in a copy.
        return Primitive, (self._pd,)

    def _weights(self, packed: PackedWeights) -> Array:
        if not isinstance(packed, PackedWeights):
            raise TypeError(
                f"packed: expected the result of reorder, found {type(packed).__name__}"
            )
        if packed.layout is not self._layout:
            if packed.layout != self._layout:
                raise ValueError(f"packed: expected {self._layout}, found {packed.layout}")
            self._layout = packed.layout  # so that the next call finds it by identity
        return packed._buffer

    def _entry(self, request: Request) -> Entry:
        if not (entry := self._entries.get(request)):
            entry = remember(self._entries, request, self._engine.bind(request))
        return self._logged(entry, request.call) if self._verbose else entry

    def _logged(self, entry: Callable[..., Any], call: Call) -> Callable[..., Any]:
        def logged(*arguments: object) -> Any:
            started, results = time.perf_counter(), entry(*arguments)
            self._log(call, 1e3 * (time.perf_counter() - started))
            return results

        return logged

    def _log(self, call: Call, milliseconds: float) -> None:
        pd, conf = self._pd, self._pd.conf
        problem = conf.problem.replace(f"t{conf.n_iter}mb{conf.mb}", f"t{call.steps}mb{call.batch}")
        fields = (pd.engine, conf.target.name, pd.prop_kind, conf.dt_conf, conf.exec_dir)
        print(
            f"rnnprims_verbose,exec,{','.join(fields)},{type(pd.desc.cell).__name__},"
            f"{problem},{milliseconds:.6g}",
            file=sys.stderr,
        )
