"""One call of a step on real tensors, as a list of ATen operators that change nothing in place.

Python's numbers are kept apart from the nodes, so equal nodes serve any values of them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from rnnprims.torch import context
from rnnprims.torch.steps import refusal
from rnnprims.torch.steps.refusal import Line, Refusal

aten = torch.ops.aten

# What a value depends on: closed-over tensors alone; xs and random draws too; the carry too, or a
# custom Function, which only the cell can differentiate; the gradient that its backward gets.
CONSTANT, INPUT, STATE, GRADIENT = range(4)
LEAVES = "carry", "x", "closed"

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0, "full": None, "fill": None}
_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset in a storage


class Ref:
    """A node, or a number. There is one object for each, so they compare by identity."""

    def __init__(self, index: int, is_number: bool) -> None:
        self.index, self.is_number = index, is_number


ref = functools.cache(Ref)


class AtenNode(NamedTuple):
    """`op` is an operator or a function; or "carry", "x", "closed", "gradient", "draw" or "custom".
    A node of several results has no shape, and `getitem` nodes follow it."""

    op: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    kind: int
    needs_grad: bool
    shape: Any
    dtype: Any

    def operands(self) -> list[int]:
        return [each.index for each in refs_in((self.args, self.keywords)) if not each.is_number]


def name_of(op: Any) -> str:
    space, _, name = str(op).partition(".")
    return name.partition(".")[0] if space == "aten" else getattr(op, "__name__", str(op))


def refs_in(values: Iterable[Any]) -> Iterator[Ref]:
    for value in values:
        if type(value) is Ref:
            yield value
        elif type(value) is tuple:
            yield from refs_in(value)


def ancestors(nodes: Sequence[AtenNode], roots: Iterable[int], passes: Any = None) -> list[int]:
    """In order, with the roots. It goes on only from those that `passes` lets it."""
    found = set(roots)
    for index in range(max(found, default=-1), -1, -1):
        if index in found and (passes is None or passes(index)):
            found.update(nodes[index].operands())
    return sorted(found)


def inputs_of(function: Any, known: list[Tensor]) -> list[Any]:
    """Those that need gradients. In place of one that is not known, it gives autograd's node."""

    def at(edge: Any, number: int) -> Any:
        found = (t for t in known if t.grad_fn is edge and t.output_nr == number)
        return edge.variable if hasattr(edge, "variable") else next(found, edge)

    return [at(*each) for each in function.next_functions if each[0] is not None]


def getitem(results: Sequence[Any], index: int) -> Any:
    return results[index]


def rewritten(old: Tensor, new: Tensor) -> Tensor:
    """A tensor that has been changed in place without gradients."""
    return new + (old - old.detach()).where(old.isfinite(), 0)


def overwritten(old: Tensor, written: Tensor, *geometries: _Geometry) -> Tensor:
    """A view, once another view of its storage has been written to."""
    index = torch.as_tensor(_overlap(*geometries), device=old.device)
    return torch.cat([old.flatten(), written.flatten()])[index]


def view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def view_as_complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(-1))


def conj(tensor: Tensor) -> Tensor:
    return tensor.conj().resolve_conj()


# A plan's tensors may lie otherwise than a recording's, so a node must depend on values alone.
_BY_VALUE: dict[str, Any] = {"view_as_real": view_as_real, "view_as_complex": view_as_complex}
_BY_VALUE |= {"_conj": conj, "_conj_physical": conj, "_neg_view": aten.neg}


@functools.lru_cache(256)
def _overlap(read: _Geometry, written: _Geometry) -> np.ndarray | None:
    """For each element that is read, its place among the old ones and then the written ones."""
    ours, theirs = (
        sum(np.ix_(*(np.arange(n) * s for n, s in zip(*each[:2], strict=True))), np.array(each[2]))
        for each in (read, written)
    )
    source = np.full(max(ours.max(), theirs.max()) + 1, -1)
    source[ours.ravel()] = np.arange(ours.size)
    source[theirs.ravel()] = np.arange(theirs.size) + ours.size
    return np.asarray(source[ours]) if (source[ours] >= ours.size).any() else None


class _Traits(NamedTuple):
    functional: Any  # the same without a change in place
    fill: str | None  # its key in `_FILLS`
    written: tuple[int | str, ...]  # the arguments that it changes
    numbers: frozenset[int | str]  # those in which an integer is a number, and not a size
    composite: Any  # what runs it as other operators
    is_random: bool
    changes_view: bool
    has_dynamic_shape: bool


@functools.cache
def _traits(op: Any) -> _Traits:
    name, arguments = op._schema.name.partition("::")[2], op._schema.arguments
    keyed = [(a.name if a.kwarg_only else index, a) for index, a in enumerate(arguments)]
    written = tuple(key for key, a in keyed if a.alias_info and a.alias_info.is_write)
    plain = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    fill = plain.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
    return _Traits(
        getattr(aten, plain, op) if written else _BY_VALUE.get(name, op),
        fill if fill in _FILLS else None,
        written,
        frozenset(k for k, a in keyed if "Tensor" in str(a.type) or "number" in str(a.type)),
        context.composite_kernel(op),
        torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name,
        torch.Tag.inplace_view in op.tags,
        torch.Tag.dynamic_output_shape in op.tags,
    )


class StepRecorder(TorchDispatchMode):
    """Attributes:
    nodes: the carry's leaves, then x's, then the rest in order.
    closed: the tensors of the "closed" nodes, in order.
    fresh: by id, those of them that a custom Function has made, each with that and its lines.
    backwards: for each "custom" node, its "gradient" nodes, and pairs of an input and its gradient.
    checks: nodes that are true wherever the loop would raise, each with the error's class, cause
        and advice. One that has no result, and raises by itself, has None.
    resolved: the ids of the copies that the running call has made of lazy conjugates and negatives.
        PyTorch makes those below autograd, so they do not say that they need gradients.
    is_busy: it is within an operator.
    """

    def __init__(self, carry: list[Tensor], xs: list[Tensor], with_lines: bool) -> None:
        super().__init__()
        self.nodes: list[AtenNode] = []
        self.lines: list[list[Line]] = []
        self.numbers: list[Any] = []
        self.closed: list[Tensor] = []
        self.backwards: list[tuple[int, tuple[int, ...], tuple[tuple[int, int], ...]]] = []
        self.checks: dict[int, tuple[type[Exception], str, str] | None] = {}
        self.refusal: Refusal | None = None
        self.is_busy, self._with_lines = False, with_lines
        self.tensors: dict[int, tuple[Tensor, int]] = {}  # by id, each with its node
        self.fresh: dict[int, tuple[Any, Tensor, list[Line]]] = {}
        self.resolved: set[int] = set()
        self._outer: set[int] = set()  # the storages that outlive the step
        self._writes: dict[int, list[tuple[_Geometry, Any, int, bool]]] = {}  # by storage
        self._functions: dict[int, tuple[Any, Tensor]] = {}  # by node
        for op, kind, tensors in ("carry", STATE, carry), ("x", INPUT, xs):
            for tensor in tensors:
                self._add_leaf(op, kind, tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # true would import the compiler

    def refuse(self, what: str, advice: str, lines: Sequence[Line] = ()) -> NoReturn:
        self.refusal = self.refusal or Refusal(what, advice, lines or refusal.users_lines())
        raise self.refusal

    def require(self, valid: Tensor, kind: type[Exception], what: str, advice: str) -> None:
        """The plan raises unless this is all true, at every step."""
        node = self.nodes[index := self.use(valid)]
        index = node.operands()[0] if node.op is aten.all.default else index  # rows stay apart
        faults = self._add(aten.logical_not.default, (ref(index, False),), self.nodes[index])
        self.checks[faults] = kind, what, advice

    def _add(self, op: Any, args: Any, like: Any, keywords: Any = (), **given: Any) -> int:
        """A node with the shape and the dtype of `like`."""
        kind, needs = CONSTANT, False
        for each in refs_in((args, keywords) if keywords else args):
            if not each.is_number:
                operand = self.nodes[each.index]
                kind, needs = max(kind, operand.kind), needs or operand.needs_grad
        shape, dtype = (None, None) if like is None else (like.shape, like.dtype)
        needs = needs and (dtype is None or dtype.is_floating_point or dtype.is_complex)
        node = AtenNode(op, args, keywords, kind, needs, shape, dtype)
        self.nodes.append(node._replace(**given) if given else node)
        self.lines.append(refusal.users_lines() if self._with_lines else [])
        return len(self.nodes) - 1

    def _name(self, tensor: Tensor, index: int) -> int:
        self.tensors[id(tensor)] = tensor, index
        return index

    def _add_leaf(self, op: str, kind: int, tensor: Tensor, *args: str) -> int:
        if tensor.layout is not torch.strided:
            self.refuse(f"uses a tensor of layout {tensor.layout}", "Make it dense before scan")
        self._outer.add(tensor.untyped_storage().data_ptr())
        self.closed += [tensor] * (op == "closed")
        needs = tensor.requires_grad
        return self._name(tensor, self._add(op, args, tensor, kind=kind, needs_grad=needs))

    def _detached(self, index: int) -> int:
        node = self.nodes[index]
        if node.op == "custom":
            return node.args[0].index
        if not node.needs_grad:
            return index
        return self._add(aten.detach.default, (ref(index, False),), node, needs_grad=False)

    def use(self, tensor: Tensor) -> int:
        """The node that has this tensor's values now, and its gradient if that flows."""
        known = self.tensors.get(id(tensor))
        index = known[1] if known else self._add_leaf("closed", CONSTANT, tensor)
        flows = (tensor.requires_grad or id(tensor) in self.resolved) and torch.is_grad_enabled()
        if self._writes and tensor.numel():
            for where, encoding, written, is_tracked in self._writes.get(_storage(tensor), ()):
                if written > index and encoding != _encoding(tensor):
                    what = "changes a tensor through a view of another type, or a conjugate one"
                    self.refuse(what, "Make a new one, as by torch.complex")
                if written > index and _overlap(_geometry(tensor), where) is not None:
                    if self.nodes[index].needs_grad and not is_tracked:
                        lines = self.lines[written]
                        self.refuse("changes a tensor behind autograd", "Make a new one", lines)
                    args = ref(index, False), ref(written, False), _geometry(tensor), where
                    index = self._add(overwritten, args, tensor)
            self._name(tensor, index)
        if flows and not self.nodes[index].needs_grad:
            index = self._from_function(tensor, index)
        return index if flows else self._detached(index)

    def _from_function(self, tensor: Tensor, index: int) -> int:
        """A tensor that has a gradient, though the operators that made it passed none on."""
        function: Any = tensor.grad_fn
        is_python = isinstance(function, BackwardCFunction)
        if function is None or (not is_python and _storage(tensor) in self._writes):
            return index  # a view, which says that it needs a gradient if its base does
        if not is_python or "BackwardHook" in function.name():
            advice = "Use plain Python in place of scripts, extensions and backward hooks"
            self.refuse(f"has a {function.name()} in its graph", advice)
        given = inputs_of(function, [each for each, _ in self.tensors.values()])
        if not all(isinstance(each, Tensor) for each in given):
            self.refuse("gives a Function an input that is unread or changed", "Use a Python loop")
        inputs = [ref(self.use(each), False) for each in given]
        args = ref(index, False), *inputs
        if all(self.nodes[each.index].kind == CONSTANT for each in args):
            self.fresh[id(tensor)] = function, tensor, refusal.users_lines()
            return self._add_leaf("closed", CONSTANT, tensor, function.name())  # with its history
        index = self._add("custom", args, tensor, kind=STATE)
        self._functions[index] = function, tensor
        return self._name(tensor, index)

    def record_backwards(self, results: list[int], run: Callable[[Tensor, Any], Any]) -> None:
        """Runs the backward of each custom Function that the results' gradients reach. A "gradient"
        node says whether it is that of the custom node, or of another of the Function's results."""
        reached = ancestors(self.nodes, results, lambda index: self.nodes[index].needs_grad)
        for index in filter(self._functions.__contains__, reached):
            function, output = self._functions.pop(index)
            slopes = [output.new_zeros(m.shape, dtype=m.dtype) for m in function._input_metadata]
            gradient = tuple(
                self._name(g, self._add("gradient", (i == output.output_nr,), g, kind=GRADIENT))
                for i, g in enumerate(slopes)
            )
            with self:
                found = run(output, slopes)
            found = found if isinstance(found, tuple) else (found,)
            wanted = [
                g for g, needs in zip(found, function.needs_input_grad, strict=False) if needs
            ]
            pairs = zip(self.nodes[index].operands()[1:], wanted, strict=True)
            rules = tuple((source, self.use(g)) for source, g in pairs if g is not None)
            self.backwards.append((index, gradient, rules))

    def check_fresh(self) -> None:
        """A Function of closed-over tensors gets the sum of all steps' gradients, and not each in
        turn. Its backward must therefore be linear."""
        for function, output, lines in self.fresh.values():
            found = []
            for factor in 2.0**-10, -(2.0**10):
                waves = (
                    torch.arange(torch.Size(m.shape).numel()).sin().view(m.shape)
                    for m in function._input_metadata
                )
                with torch.no_grad():
                    slopes = function.apply(*(factor * wave.to(output) for wave in waves))
                slopes = slopes if isinstance(slopes, tuple) else (slopes,)
                found.append([slope / factor for slope in slopes if slope is not None])
            if not all(
                torch.allclose(a, b, 1e-2, equal_nan=True) for a, b in zip(*found, strict=True)
            ):
                what = "applies to weights a Function whose backward is not linear"
                self.refuse(what, "Apply it once, before scan", lines)

    def _argument(self, value: Any, is_number: bool) -> Any:
        if isinstance(value, Tensor):
            return ref(self.use(value), False)
        if isinstance(value, (list, tuple)):
            return tuple([self._argument(each, False) for each in value])
        if type(value) in (float, complex, torch.Generator) or (
            is_number and type(value) is int and abs(value) > 1
        ):
            self.numbers.append(value)
            return ref(len(self.numbers) - 1, True)
        return value

    @context.hidden_from_compiler
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_busy, self.is_busy = self.is_busy, True
        try:
            for kind in types:
                if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    self.refuse(f"uses a {kind.__name__}", "Use plain tensors")
            if composite := _traits(op).composite:  # as under inference mode
                with self:
                    return composite(*args, **(kwargs or {}))
            return self._record(op, args, kwargs or {})
        finally:
            self.is_busy = was_busy

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = _traits(op)
        if op is aten.detach.default:
            self._name(result := op(*args), self._detached(self.use(args[0])))
            return result
        if op is aten.lift_fresh.default:  # of torch.tensor, which the step may go on to change
            return self._record(aten.clone.default, args, kwargs)
        if op is aten.native_dropout.default and self.nodes[self.use(args[0])].kind:
            ones = self._record(aten.ones_like.default, args[:1], {})
            scale, mask = self._record(op, (ones, *args[1:]), {})
            return self._record(aten.mul.Tensor, (args[0], scale), {}), mask
        targets = [args[key] if isinstance(key, int) else kwargs[key] for key in traits.written]
        if "batch_norm" in op._schema.name and any(each is True for each in args[5:6]):
            targets += [each for each in args[3:5] if isinstance(each, Tensor)]
        given = tuple([self._argument(v, i in traits.numbers) for i, v in enumerate(args)])
        named = [(k, v) for k, v in kwargs.items() if k not in traits.written]
        keywords = tuple([(k, self._argument(v, k in traits.numbers)) for k, v in named])
        for target in targets:
            self._check_write(target, len(targets))
        if traits.has_dynamic_shape:
            deciding = (self.nodes[r.index] for r in refs_in(given) if not r.is_number)
            if any(
                n.kind and (op is not aten.index.Tensor or n.dtype is torch.bool) for n in deciding
            ):
                self.refuse("makes a tensor whose shape depends on data", "Use torch.where")
        if traits.is_random:
            result, index = self._draw(op, args, kwargs, given, keywords)
        else:
            result = op(*args, **kwargs)
            index = self._computed(traits, result, given, keywords)
        if op is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
            self.resolved.add(id(result))
        if targets and not (torch.is_grad_enabled() or traits.changes_view):
            old = self.tensors[id(result)][1]
            if self.nodes[old].needs_grad and result.requires_grad:  # and it keeps its history
                self._name(
                    result, self._add(rewritten, (ref(old, False), ref(index, False)), result)
                )
                index = self.tensors[id(result)][1]
        if isinstance(result, Tensor):
            self._name(result, index)
        elif isinstance(result, (list, tuple)):
            for position, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._name(each, self._add(getitem, (ref(index, False), position), each))
                elif each is not None and self.nodes[index].kind and "attention" not in str(op):
                    self.refuse(*refusal.BRANCH)  # an attention's numbers are sizes
        elif result is None:
            self.checks[index] = None
        elif self.nodes[index].kind:
            self.refuse(*refusal.BRANCH)
        if targets and result.numel() and not traits.changes_view:
            is_tracked = result.requires_grad and torch.is_grad_enabled()
            if not is_tracked:
                self.lines[index] = refusal.users_lines()
            write = _geometry(result), _encoding(result), index, is_tracked
            self._writes.setdefault(_storage(result), []).append(write)
        return result

    def _computed(self, traits: _Traits, result: Any, args: Any, keywords: Any) -> int:
        like = result if isinstance(result, Tensor) else None
        if traits.fill:
            value = args[-1] if _FILLS[traits.fill] is None else _FILLS[traits.fill]
            if type(value) is not Ref or value.is_number:  # only the shape of a tensor is used
                placed = ("dtype", result.dtype), ("device", result.device)
                return self._add(aten.full.default, (result.shape, value), like, placed)
        if traits.functional in (aten.copy, aten.fill):
            return self._add(aten.expand.default, (args[1], result.shape), like)
        return self._add(traits.functional, args, like, keywords)

    def _check_write(self, target: Any, count: int) -> None:
        is_outer = count > 1 or not isinstance(target, Tensor)
        if not is_outer:
            self.use(target)  # which may be the first
            is_outer = target.numel() > 0 and _storage(target) in self._outer
        if is_outer:
            self.refuse(
                "changes in place its arguments or a tensor from outside",
                "Write h = h + x for h += x, keep all state in the carry, and put a batch norm or "
                "a spectral norm in evaluation mode",
            )

    def _draw(self, op: Any, args: Any, kwargs: Any, given: Any, keywords: Any) -> tuple[Any, int]:
        """The plan draws for each step, in the loop's order."""
        blank = None
        if 0 in _traits(op).written or op._schema.name.endswith("_like"):
            blank, given = (*_geometry(args[0])[:2], args[0].dtype, args[0].device), given[1:]
        result = _drawn_aside(op.overloadpacket, args, kwargs)
        like = result if isinstance(result, Tensor) else None
        index = self._add("draw", (op, blank, *given), like, keywords)
        if self.nodes[index].kind or any(node.kind == GRADIENT for node in self.nodes):
            self.refuse(
                f"draws by {op} in a backward, or from a distribution that changes at each step",
                "Draw plain noise, as by torch.rand_like or randn_like, and compute from that",
            )
        self.nodes[index] = self.nodes[index]._replace(kind=INPUT, needs_grad=False)
        return result, index


def _drawn_aside(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """From a new generator if the operator takes one: other threads may be using PyTorch's."""
    device = kwargs.get("device") or next((a.device for a in args if isinstance(a, Tensor)), "cpu")
    if any("Generator" in str(getattr(op, name)._schema) for name in op.overloads()):
        args = [each for each in args if not isinstance(each, torch.Generator)]
        return op(*args, **kwargs | {"generator": torch.Generator(device)})
    with torch.random.fork_rng([device] if torch.device(device).type == "cuda" else []):
        return op(*args, **kwargs)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _encoding(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
