"""The recurrence of a step: as a cell that XLA calls, and as the `lax.scan` that it stands for."""

import collections
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnprims import cells
from rnnprims.cells import expr
from rnnprims.cells.expr import Expr
from rnnprims.conf.desc import RnnDesc, programs_of, with_capacity
from rnnprims.hosts import xla
from rnnprims.jax.graph import CONSTANT, INPUT, STATE
from rnnprims.jax.lowering import JaxprLowering
from rnnprims.jax.values import Supply
from rnnprims.primitive.descriptor import PrimitiveDesc
from rnnprims.runtime.lazy import lazy

Roles = dict[str, list[Any]]  # arrays, or their shapes, by the role of their ports
_FEWEST_STEPS, _FEWEST_ROWS, _FEW_WEIGHTS = 4, 24, 2**15


class _Lowered(cells.Cell):
    """Attributes:
    supplies: by the name of the input, the state or the weights that each is.
    """

    def __init__(self, states: dict[Expr, Expr], outputs: list[Expr]) -> None:
        nodes = expr.walk([*states, *states.values(), *outputs])
        loads = [node for node in nodes if node.op == "load"]
        self._new = states | {node: node for node in loads if node.payload.role == "row"}
        self._outputs = outputs
        # The input with the most products is x, whose products join the layer GEMM.
        work = collections.Counter({n.payload: 1 for n in loads if n.payload.role == "input"})
        for layer in (node for node in nodes if node.op == "dense"):
            for part in layer.args[0].args if layer.args[0].op == "cat" else layer.args:
                if part.op == "load" and part.payload in work:
                    work[part.payload] += part.payload.width * layer.payload.width
        self._names = {max(work, key=work.__getitem__, default=Supply("input", 1)): "x"}
        for supply in (node.payload for node in nodes if node.op in ("load", "dense")):
            self._names.setdefault(supply, f"{supply.role}{len(self._names)}")
        self.supplies = {name: supply for supply, name in self._names.items()}
        vars(self)["states"] = {self._names[old.payload]: old.payload.width for old in self._new}

    def equations(self, step: cells.Step) -> list[Expr]:
        states = dict(zip(self._new, step.states, strict=True))

        def read(node: Expr) -> Expr | None:
            if node.op not in ("load", "dense") or node in states:
                return states.get(node)
            name, width = self._names[node.payload], node.payload.width
            if node.op == "dense":
                return step.dense(node.args[0], width, name, bias=False)
            if node.payload.role == "input":
                return step.x if name == "x" else step.side_input(name, width)
            return step.vectors(name, 1, width=width)[0]

        copies = expr.rewrite([*self._new.values(), *self._outputs], read)
        if self._outputs:
            step.output(*(copies[value] for value in self._outputs))
        return [copies[value] for value in self._new.values()]


class FusedScan:
    """A function of arrays of one dtype. It takes `constants`, the carry, and `inputs` with a first
    axis of time. It gives the last carry, and then `outputs` at each step.

    Args:
        carry: each old variable's new one.
        scan: ours, with which a batch of such calls is fused anew.

    Attributes:
        pays: whether our kernels are faster than XLA's loop. That is so if there are matrices, and
            they are read often enough to be worth packing.
    """

    def __init__(
        self, lowering: JaxprLowering, carry: dict[int, int], outputs: list[int], steps: int,
        reverse: bool, unroll: int, scan: Callable[..., Any],
    ) -> None:  # fmt: skip
        self.graph, self.dtype, self._batch = lowering.graph, lowering.dtype, lowering.values.batch
        self.carry, self.outputs, self.steps, self.reverse = carry, outputs, steps, reverse
        self.unroll, self.scan, self.eager = unroll, scan, dict[object, Any]()
        old = [*map(lowering.state, carry)]
        lowering.lower(roots := [*carry.values(), *outputs])
        new = [lowering.result(var, True)[0] for var in carry.values()]
        given = [lowering.result(var, False) for var in outputs]
        self._outers = [outer for *_, outer in given]
        self._cell = _Lowered(dict(zip(old, new, strict=True)), [value for value, *_ in given])
        self._desc = RnnDesc(
            self._cell, self._cell.supplies["x"].width, 1, dtype=self.dtype.name,
            direction="r2l" if reverse else "l2r",
        )  # fmt: skip
        self._widths = [width for _, width, _ in given]
        size = sum(math.prod(s) for s in self._desc.weight_shapes(0).values() if len(s) == 3)
        is_read_often = steps * self._batch >= _FEWEST_ROWS or size <= _FEW_WEIGHTS
        self.pays = size > 0 and steps >= _FEWEST_STEPS and is_read_often
        taken = {supply.var for supply in self._cell.supplies.values()} - {None}

        def is_given(var: int) -> bool:
            return var in taken or not (var in lowering.own or lowering.is_number(var))

        taken.update(self.graph.ancestors(roots, is_given)[1])
        self.constants, self.inputs, _ = (
            sorted(var for var in taken if var is not None and lowering.kind(var) == kind)
            for kind in (CONSTANT, INPUT, STATE)
        )

    def __repr__(self) -> str:
        return f"FusedScan(T={self.steps}, N={self._batch}, states={self._desc.state_sizes})"

    def parts(self, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        first, last = len(self.constants), len(self.constants) + len(self.carry)
        return list(args[:first]), list(args[first:last]), list(args[last:])

    def step(self, constants: Sequence[Any], carry: Sequence[Any], x: Sequence[Any]) -> Any:
        pairs = zip(
            [*self.constants, *self.carry, *self.inputs], [*constants, *carry, *x], strict=True
        )
        given = {var: array.astype(self.graph.avals[var].dtype) for var, array in pairs}
        found = self.graph.evaluate([*self.carry.values(), *self.outputs], given)
        found = [jnp.asarray(array, self.dtype) for array in found]
        return found[: len(carry)], found[len(carry) :]

    def plain(self, *args: Any) -> list[Any]:
        constants, init, xs = self.parts(args)
        step = functools.partial(self.step, constants)
        carry, ys = jax.lax.scan(step, init, xs, self.steps, self.reverse, self.unroll)
        return carry + ys

    def _operands(self, *args: Any) -> Roles:
        arrays = dict(zip([*self.constants, *self.carry, *self.inputs], args, strict=True))

        def supplied(name: str) -> Any:
            supply = self._cell.supplies[name]
            if supply.var is None:
                rows = (self.steps, self._batch) if supply.role == "input" else (1,)
                return jnp.zeros((*rows, supply.width), self.dtype)
            take = jax.vmap(supply.take) if supply.role == "input" else supply.take
            return take(arrays[supply.var])

        names = {
            "x": ["x"], "parameters": self._desc.weight_shapes(0), "state": self._cell.states,
            "side_inputs": programs_of(self._desc)[0].side_inputs,
        }  # fmt: skip
        return {role: [*map(supplied, each)] for role, each in names.items()}

    def _result_shapes(self) -> Roles:
        ys = [(self.steps, self._batch, width) for width in self._widths]
        states = [(self._batch, width) for width in self._desc.state_sizes]
        return {"state_out": states, "y": ys[:1], "side_outputs": ys[1:]}

    def _results(self, found: Roles) -> list[Any]:
        shapes = [self.graph.avals[var].shape for var in (*self.carry, *self.outputs)]
        carry = [*map(jnp.reshape, found["state_out"], shapes[: len(self.carry)])]
        ys = zip(
            found["y"] + found["side_outputs"], self._outers, shapes[len(carry) :], strict=True
        )
        return carry + [
            y.reshape(*y.shape[:2], outer, -1).swapaxes(1, 2).reshape(self.steps, *shape)
            for y, outer, shape in ys
        ]

    @lazy
    def workspace_bytes(self) -> int:
        desc = with_capacity(self._desc, self.steps, self._batch)
        return xla.RECEIPT_BYTES + PrimitiveDesc(desc, "forward_training").workspace_size

    def _call(self, kind: str, operands: Roles, shapes: Roles) -> Roles:
        conf = PrimitiveDesc(self._desc, kind).conf
        key = xla.register(conf, [role for role, each in (operands | shapes).items() if each])
        given = [array for arrays in operands.values() for array in arrays]
        types = [
            jax.ShapeDtypeStruct(shape, np.uint8 if role == "workspace" else self.dtype)
            for role, each in shapes.items()
            for shape in each
        ]
        axes = frozenset().union(*map(varying_axes, given))
        found = jax.ffi.ffi_call(_target(), types)(
            *(varying(array, axes) for array in given), key=np.int64(key)
        )
        arrays = (varying(array, axes) for array in found)
        return {role: [next(arrays) for _ in each] for role, each in shapes.items()}

    def forward(self, args: Sequence[Any], saves: bool) -> list[Any]:
        """The results and then, if it `saves` one, the workspace."""
        shapes = self._result_shapes() | {"workspace": [(self.workspace_bytes,)] if saves else []}
        kind = "forward_training" if saves else "forward_inference"
        found = self._call(kind, self._operands(*args), shapes)
        return self._results(found) + found["workspace"]

    def backward(
        self, args: Sequence[Any], workspace: Any, slopes: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        """The gradients that are `wanted`, from those of the results."""
        operands, pull_operands = jax.vjp(self._operands, *args)
        axes = varying_axes(workspace)
        results = {
            role: [varying(jnp.zeros(shape, self.dtype), axes) for shape in shapes]
            for role, shapes in self._result_shapes().items()
        }
        (incoming,) = jax.vjp(self._results, results)[1](list(slopes))
        given = {role: operands[role] for role in ("x", "parameters")} | {"workspace": [workspace]}
        given |= {f"d{role}": arrays for role, arrays in incoming.items()}
        # The kernels give all gradients of a role, or none.
        variables = [*self.constants, *self.carry, *self.inputs]
        needs = {var for var, wants in zip(variables, wanted, strict=True) if wants}
        roles = {
            "x" if name == "x" else _ROLES[supply.role]
            for name, supply in self._cell.supplies.items()
            if supply.var in needs
        }
        shapes = {f"d{r}": [a.shape for a in each] for r, each in operands.items() if r in roles}
        found = self._call("backward", given, shapes) if shapes else {}
        gradients = pull_operands(
            {r: found.get(f"d{r}", [*map(jnp.zeros_like, each)]) for r, each in operands.items()}
        )
        return [gradient for gradient, wants in zip(gradients, wanted, strict=True) if wants]


_ROLES = {
    "state": "state", "row": "state", "input": "side_inputs", "vector": "parameters",
    "dense": "parameters",
}  # fmt: skip


def varying_axes(array: Any) -> frozenset[Any]:
    """Of the mesh, within `shard_map`."""
    return jax.typeof(array).manual_axis_type.varying


def varying(array: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


@functools.cache
def _target() -> str:
    address = ctypes.CFUNCTYPE(None)(xla.handler_address())
    jax.ffi.register_ffi_target("rnnprims", jax.ffi.pycapsule(address), platform="cpu")
    return "rnnprims"
