"""A step whose carry has a matrix, as a `MatrixProgram`, if it is one.

It goes from the results back to the leaves, and gives each tensor a *layout*: for each dimension,
the letters of `cells.matrix` that are longer than 1. The step fits if each leaf of the carry is
always met in one layout. Of what does not depend on the carry, the kernel computes only matrices,
such as outer products, which PyTorch would hold for every step.
"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.cells import expr, functions
from rnnprims.cells.derive import substituted
from rnnprims.cells.expr import Expr
from rnnprims.cells.matrix import LETTERS, MatrixPort, MatrixProgram
from rnnprims.cells.program import Place
from rnnprims.cells.staging import MAX_NODES
from rnnprims.conf.matrix import MatrixSizes
from rnnprims.runtime.lazy import lazy
from rnnprims.torch.matrix import MatrixCall, run_matrix
from rnnprims.torch.steps import rules
from rnnprims.torch.steps.recording import INPUT, STATE, Ref, StepRecorder, ancestors, name_of, ref
from rnnprims.torch.steps.refusal import lost_phase
from rnnprims.torch.steps.rows import FACTORS
from rnnprims.torch.steps.spans import Spans

Layout = tuple[str, ...]
_PERMUTES = "t", "transpose", "permute"
_KEEPS_ORDER = rules.VIEWS - {*_PERMUTES, "expand"} | {"slice", "select", "narrow"}
_RESHAPES = "view", "_unsafe_view", "reshape"
_WIDE = 256  # numbers in a row. A narrower flat state is quicker in an ordinary cell
_MOST_TRIALS = 32  # of the other leaves' layouts
_USUAL = "ghiu", "ghui", "ghu", "ghi", "gh"  # orders of the letters after n
_ANY = _USUAL + tuple("".join(o) for n in range(5) for o in itertools.permutations("ghiu", n))


class _UnfitError(Exception):
    pass


def matrix_step(
    recording: StepRecorder, carry: Sequence[int], ys: Sequence[int], device: Any
) -> "MatrixStep | None":
    """The matrix is the largest leaf or, if that is wide, one of its views."""
    nodes = recording.nodes
    leaves = [leaf for leaf in range(len(carry)) if nodes[leaf].shape.numel()]
    if (largest := max(leaves, key=lambda i: nodes[i].shape.numel(), default=None)) is None:
        return None
    shapes = [own := nodes[largest].shape]
    for node in nodes if own[1:].numel() >= _WIDE else ():
        if name_of(node.op) in _RESHAPES and node.operands() == [largest]:
            shapes += [node.shape] * (node.shape[:1] == own[:1] and node.shape not in shapes)
    found = (_as_matrix(recording, carry, ys, device, leaves, largest, each) for each in shapes)
    return next(filter(None, found), None)


def _as_matrix(
    recording: StepRecorder, carry: Sequence[int], ys: Sequence[int], device: Any,
    leaves: list[int], largest: int, shape: torch.Size,
) -> "MatrixStep | None":  # fmt: skip
    """Either of the last two axes of this shape may be the inner one. Of the choices that
    fit, this leaves the least to PyTorch. Several queries of one matrix are an axis of heads that
    the states lack. Each query then runs them anew, so that must halve what is left."""
    nodes, long = recording.nodes, [size for size in shape[1:] if size > 1]
    if not 2 <= len(long) <= 4:
        return None

    def fitting(sizes: dict[str, int], choices: Iterable[Iterable[Layout]]) -> Iterator[MatrixStep]:
        for layouts in itertools.islice(choices, _MOST_TRIALS):
            with contextlib.suppress(_UnfitError, RecursionError):
                states = dict(zip(leaves, layouts, strict=True))
                yield MatrixStep(recording, carry, ys, device, sizes, states)

    def with_orders(orders: Sequence[str]) -> Iterator[MatrixStep]:
        for last in "iu", "ui":
            sizes = dict(zip("n" + "gh"[: len(long) - 2] + last, [shape[0], *long], strict=True))
            options = [_layouts(sizes, nodes[leaf].shape, orders) for leaf in leaves]
            order = "".join(sizes).removeprefix("n")
            options[leaves.index(largest)] = _layouts(sizes, nodes[largest].shape, [order])
            yield from fitting(sizes, itertools.product(*options))

    def left(step: MatrixStep) -> int:
        return sum(nodes[index].shape.numel() for index in step.outputs)

    found = [*with_orders(_USUAL)] or [*with_orders(_ANY)]
    best = min(found, key=left, default=None)
    if best is None or "h" in best.sizes or left(best) < math.prod(shape):
        return best
    counts = {n for i in best.after if nodes[i].kind == STATE for n in nodes[i].shape or ()}
    queried = (
        each
        for step, count in itertools.product(found, sorted(counts - {0, 1}))
        for each in fitting(step.sizes | {"h": count}, [step.states.values()])
        if 2 * left(each) <= left(best)
    )
    return min(queried, key=left, default=best)


def _cut(sizes: dict[str, int], letters: str, shape: Sequence[int]) -> Layout:
    """These letters, in their order, dealt to the dimensions of a shape."""
    words, rest = [], [letter for letter in letters if sizes.get(letter, 1) > 1]
    for size in shape:
        words.append("")
        while rest and size % sizes[rest[0]] == 0:
            size, words[-1] = size // sizes[rest[0]], words[-1] + rest.pop(0)
        if size != 1:
            raise _UnfitError
    if rest:
        raise _UnfitError
    return tuple(words)


def _layouts(sizes: dict[str, int], shape: Any, orders: Sequence[str] = _ANY) -> list[Layout]:
    """Those that a state or an output may have."""
    found = []
    for order in orders if shape is not None else ():
        with contextlib.suppress(_UnfitError):
            found.append(_cut(sizes, f"n{order}", shape))
    return [*dict.fromkeys(found)]


def _has_inner(place: Any) -> bool:
    return type(place) is not int and "i" in "".join(place[1])


def _axes(layout: Layout, is_sequence: bool = False) -> str:
    return " ".join(["t"] * is_sequence + [word or "1" for word in layout])


class MatrixStep:
    """Attributes:
    states, outputs, inputs: the nodes of each, with their layouts. An input may have several.
    after, pinned: as in a `Lowering`.
    """

    def __init__(
        self, recording: StepRecorder, carry: Sequence[int], ys: Sequence[int], device: Any,
        sizes: dict[str, int], states: dict[int, Layout],
    ) -> None:  # fmt: skip
        self._nodes, self._numbers = list(recording.nodes), recording.numbers
        self.sizes, self.states, self.pinned = sizes, states, dict[int, float]()
        self._device = device
        is_wide = any(node.kind and node.dtype is torch.float64 for node in self._nodes)
        self.dtype = torch.float64 if is_wide else torch.float32
        self._elementwise = rules.elementwise(self.dtype)
        self._known: dict[tuple[int, Layout], Expr | None] = {}
        self._backwards = {each[0]: each[1:] for each in recording.backwards}
        self._recurrent = set(ancestors(self._nodes, carry))
        self._phases: dict[Expr, tuple[int, Expr]] = {}  # periodic values: nodes, and 1 if lost
        if not all(self._nodes[leaf].dtype.is_floating_point for leaf in states):
            raise _UnfitError
        self._roots = [self._value(carry[leaf], layout) for leaf, layout in states.items()]
        self.outputs: dict[int, Layout] = {}
        self.after = ancestors(self._nodes, ys, self._is_left_to_torch)
        self._roots += [self._value(*pair) for pair in self.outputs.items()]
        graph = dict.fromkeys(expr.walk(self._roots))
        customs = [
            i for (i, _), v in self._known.items() if self._nodes[i].op == "custom" and v in graph
        ]
        left = (self._nodes[index].op for index in self.after if index not in self.outputs)
        if len(set(customs)) < len(customs) or "custom" in left:
            raise _UnfitError  # a Function's backward runs once, and only in a kernel
        self.has_functions = bool(customs)
        lost = [each for value, each in self._phases.items() if value in graph]
        self.guards = [
            lost_phase(name_of(self._nodes[i].op), self.dtype, recording.lines[i]) for i, _ in lost
        ]
        self._roots += [expr.inner_sum(flag) for _, flag in lost]
        places = expr.places(self._roots)
        self._scalars = [place for place in places if type(place) is int]
        self.inputs = [p for p in places if type(p) is not int and p[0] not in states]
        spans_one = any(len({"i", "u"} & {*"".join(layout)}) == 1 for _, layout in self.inputs)
        if len(graph) > MAX_NODES or not (spans_one or any(n.op == "inner_sum" for n in graph)):
            raise _UnfitError  # with no use for the inner axis, it is an ordinary cell

    def _is_left_to_torch(self, index: int) -> bool:
        if (node := self._nodes[index]).kind != STATE:
            return False
        for layout in _layouts(self.sizes, node.shape):
            with contextlib.suppress(_UnfitError):
                self._value(index, layout)
                self.outputs[index] = layout
                return False
        return True

    def _value(self, index: int, layout: Layout) -> Expr:
        """A load names a node with its layout, or one of Python's numbers by its index."""
        if (key := (index, layout)) not in self._known:
            node, self._known[key] = self._nodes[index], None
            is_matrix = node.kind == INPUT and {"i", "u"} <= {*"".join(layout)}
            if node.kind >= STATE or is_matrix or name_of(node.op) in rules.VIEWS:
                with contextlib.suppress(_UnfitError, TypeError):  # a form that its rule lacks
                    self._known[key] = self._computed(index, layout)
            is_given = self.states.get(index) == layout or node.kind < STATE
            if self._known[key] is None and is_given and not node.dtype.is_complex:
                self._known[key] = expr.load(key)
        if (value := self._known[key]) is None:
            raise _UnfitError
        return value

    def _broadcast(self, value: Any, layout: Layout) -> Any:
        """An argument of an operator that works element by element."""
        if type(value) is not Ref:
            return expr.as_expr(value) if isinstance(value, int) else value
        if value.is_number:
            return expr.load(value.index)
        shape = self._nodes[value.index].shape
        pairs = zip(layout[len(layout) - len(shape) :], shape, strict=True)
        return self._value(value.index, tuple([word * (size > 1) for word, size in pairs]))

    def _computed(self, index: int, layout: Layout) -> Expr:
        node, name = self._nodes[index], name_of(self._nodes[index].op)
        operands, keywords = node.operands(), dict(node.keywords)
        dtypes = {node.dtype, *(self._nodes[each].dtype for each in operands)}
        rounds = self.dtype is torch.float64 and node.dtype is torch.float32
        if not operands or None in dtypes or rounds:
            raise _UnfitError
        if name == "custom":
            return self._custom(index, layout)
        if not (node.dtype.is_floating_point or (node.dtype is torch.bool and name != "add")):
            raise _UnfitError
        if dtypes <= {torch.bool, torch.int32, torch.int64} and len(dtypes) > 1:
            raise _UnfitError  # real numbers may not tell large integers apart
        if keywords.get("device", self._device) != self._device:
            raise _UnfitError
        shape, letters = self._nodes[operands[0]].shape, "".join(layout)
        if name in _KEEPS_ORDER and shape.numel() == node.shape.numel() and len(dtypes) == 1:
            return self._value(operands[0], _cut(self.sizes, letters, shape))
        if name in _PERMUTES:
            order = node.op(torch.empty([*range(len(shape))], device="meta"), *node.args[1:]).shape
            return self._value(operands[0], (*(layout[order.index(a)] for a in sorted(order)),))
        if name in ("sum", "mean") and not rules.is_rounding(
            self._nodes[operands[0]].dtype, node.dtype
        ):
            given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | keywords
            dims = {dim % len(shape) for dim in given.get("dim") or range(len(shape))}
            words = iter([word for word in layout if word])
            summed = self._summed([size for a, size in enumerate(shape) if a in dims], letters)
            own = [
                (summed if a in dims else next(words)) if n > 1 else "" for a, n in enumerate(shape)
            ]
            value = self._value(operands[0], tuple(own))
            total = expr.inner_sum(value) if summed else value
            return total / self.sizes["i"] if name == "mean" and summed else total
        if factors := FACTORS.get(name):
            *pair, result = factors.split()
            summed = self._summed(self._nodes[operands[-2]].shape[-1:], letters)
            named = dict(zip(result, layout, strict=True)) | {"k": summed}
            a, b = map(self._value, operands[-2:], [(*map(named.__getitem__, p),) for p in pair])
            product = expr.inner_sum(a * b) if summed else a * b
            if len(operands) == 2:
                return product
            if keywords.get("beta") == 0:  # which ignores a NaN
                raise _UnfitError
            scales = (self._broadcast(keywords.get(key, 1), ()) for key in ("beta", "alpha"))
            return next(scales) * self._broadcast(node.args[0], layout) + next(scales) * product
        args, rule = node.args, self._elementwise.get(name)
        if name in ("_to_copy", "expand") and (node.dtype is not torch.bool or len(dtypes) == 1):
            args, keywords, rule = args[:1], {}, expr.as_expr
            if rules.is_rounding(self._nodes[operands[0]].dtype, node.dtype):
                rule = functools.partial(rules.narrowed, self.dtype, node.dtype)
        elif name == "pow" and (type(args[1]) is not Ref or args[1].is_number):
            power = self._numbers[args[1].index] if type(args[1]) is Ref else args[1]
            if by_products := functions.power_by_products(power):
                self.pinned |= {args[1].index: power} if type(args[1]) is Ref else {}
                args, rule = args[:1], by_products
        if rule is None:
            raise _UnfitError
        keywords = {key: self._broadcast(value, layout) for key, value in keywords.items()}
        values = [self._broadcast(arg, layout) for arg in args]
        value = expr.as_expr(rule(*values, **keywords))
        if name in rules.PERIODIC:  # PyTorch is exact for any number, so it keeps what is small
            if index not in self._recurrent and not {"i", "u"} <= {*letters}:
                raise _UnfitError
            whole = 1 / torch.finfo(self.dtype).eps
            self._phases[value] = index, functions.has_lost_phase(whole, *values)
        return value

    def _custom(self, index: int, layout: Layout) -> Expr:
        """A Function that works element by element. Lanes and tiles each have a share of the
        gradient of a value that lacks their axis, which will do only for a linear backward."""
        node = self._nodes[index]
        value = self._value(node.args[0].index, layout)
        slopes, pairs = self._backwards.get(index, ((), ()))
        slope = Expr("gradient")
        self._known |= {(each, layout): slope for each in slopes}
        own, letters = [], {*"".join(layout)}
        for source, result in pairs:
            like, shape = self._nodes[source].shape, self._nodes[result].shape
            fits = all(a in (1, b) for a, b in zip(like[::-1], shape[::-1], strict=False))
            if len(slopes) > 1 or shape != node.shape or len(like) > len(shape) or not fits:
                raise _UnfitError
            rule = functools.partial(substituted, self._value(result, layout), slope)
            own.append((self._broadcast(ref(source, False), layout), rule))
        if not all(expr.has_linear_rule(expr.custom_gradient(value, pair)) for pair in own):
            inner = expr.inner_nodes(expr.walk([value]), _has_inner)
            if self.sizes.keys() - letters - {*"ni"} or ("i" in letters and value not in inner):
                raise _UnfitError
        return expr.custom_gradient(value, *own)

    def _summed(self, sizes: Sequence[int], letters: str) -> str:
        """The letter of a sum over these sizes, whose result has those letters."""
        long = [size for size in sizes if size > 1]
        if long and (long != [self.sizes["i"]] or "i" in letters):
            raise _UnfitError
        return "i" * len(long)

    def rows_of(self, index: int, layout: Layout) -> Tensor:
        """(N, width): the places in this node that each row reads."""
        letters, count = "".join(layout), self._nodes[index].shape.numel()
        places = torch.arange(count).view([self.sizes[letter] for letter in letters])
        places = places.movedim(letters.index("n"), 0) if "n" in letters else places[None]
        return places.reshape(len(places), -1).expand(self.sizes["n"], -1)

    @lazy
    def _program(self) -> MatrixProgram:
        given = [*self.states.items(), *self.inputs]
        ports = [MatrixPort("step", _axes(w, self._nodes[i].kind == INPUT)) for i, w in given]
        loads = {key: expr.load(Place("given", number)) for number, key in enumerate(given)}
        loads |= {key: expr.load(Place("scalar", j)) for j, key in enumerate(self._scalars)}
        ours = expr.rewrite(self._roots, lambda n: loads[n.payload] if n.op == "load" else None)
        roots = expr.with_rounded_products([ours[root] for root in self._roots])
        count = len(self.states)
        outputs = tuple([_axes(layout, True) for layout in self.outputs.values()])
        outputs += ("t n g h u",) * len(self.guards)
        return MatrixProgram((*ports,), outputs, roots[:count], roots[count:], len(self._scalars))

    def run(self, tensors: dict[int, Any], numbers: list[Any], spans: Spans) -> Sequence[Tensor]:
        """The outputs, and then the last states."""
        given, program = (
            [tensors[i] for i, _ in (*self.states.items(), *self.inputs)],
            self._program,
        )
        if spans.lengths is not None:
            given, program = [*given, spans.active(self._device)], program.masked
        sizes = MatrixSizes(spans.steps, *(self.sizes.get(letter, 1) for letter in LETTERS[1:]))
        call = MatrixCall(program, sizes, [float(numbers[i]) for i in self._scalars], spans.reverse)
        for index, tensor in enumerate(
            given
        ):  # the states and the first input give the results' type
            is_read = index > len(self.states) and tensor.dtype in (torch.float16, torch.bfloat16)
            given[index] = tensor.to(self._device, tensor.dtype if is_read else self.dtype)
        results, count = [*run_matrix(call, given)], len(self.outputs)
        for error in self.guards:
            if results.pop(count).any():
                raise copy.copy(error)
        return results
