"""A step's jaxpr as one list of nodes, in which each variable is a number and has a *kind*."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core, source_info_util

from rnnprims.cells import TraceError

CONSTANT, INPUT, STATE = range(3)  # it follows from closed-over arrays; also from x; or the carry
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}

Arrays = dict[int, Any]  # by variable


class UnfusedError(Exception):
    """What the step does that a cell cannot. `JaxprNode.refusal` says where."""


class JaxprNode(NamedTuple):
    eqn: core.JaxprEqn
    operands: list[int]
    results: list[int]
    callers: tuple[core.JaxprEqn, ...]  # the calls that it was inlined from

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def apply(self, *operands: Any) -> list[Any]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            found = primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params))
        return found if primitive.multiple_results else [found]

    def refusal(self, what: object) -> TraceError:
        lines = (source_info_util.summarize(eqn.source_info) for eqn in (*self.callers, self.eqn))
        return TraceError(
            f"f: its `{self.name}` {what}. Write the step another way, or use jax.lax.scan."
            + "".join(f"\n  {line}" for line in lines if line)
        )


class JaxprGraph:
    """Attributes:
    avals: by variable.
    fixed: the values of literals, and of the constants of inner jaxprs.
    makers: by variable, the index of its node. Those only grow along a chain.
    """

    def __init__(self) -> None:
        self.avals: list[Any] = []
        self.nodes: list[JaxprNode] = []
        self.fixed: Arrays = {}
        self.makers: dict[int, int] = {}

    def variable(self, aval: Any, *value: Any) -> int:
        self.fixed.update(zip([len(self.avals)], value, strict=False))
        self.avals.append(aval)
        return len(self.avals) - 1

    def inline(self, closed: Any, operands: Sequence[int], *callers: core.JaxprEqn) -> list[int]:
        """Adds a jaxpr and the functions that it calls, but for those with custom gradients."""
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            known[var] = self.variable(var.aval, value)

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self.variable(atom.aval, atom.val) if is_literal else known[atom]

        for eqn in jaxpr.eqns:
            given = [*map(read, eqn.invars)]
            if body := _CALLS.get(eqn.primitive.name):
                results = self.inline(eqn.params[body], given, *callers, eqn)
            else:
                results = [self.variable(var.aval) for var in eqn.outvars]
                self.makers |= dict.fromkeys(results, len(self.nodes))
                self.nodes.append(JaxprNode(eqn, given, results, callers))
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def ancestors(
        self, roots: Iterable[int], is_given: Callable[[int], bool] = lambda _: False
    ) -> tuple[list[JaxprNode], list[int]]:
        """The nodes that these variables need, in order; and the variables that those start from,
        apart from the fixed ones."""
        seen, pending, made, leaves = set[int](), list(roots), set[int](), list[int]()
        while pending:
            if (var := pending.pop()) in seen:
                continue
            seen.add(var)
            if is_given(var) or (var not in self.makers and var not in self.fixed):
                leaves.append(var)
            elif var in self.makers:
                made.add(self.makers[var])
                pending += self.nodes[self.makers[var]].operands
        return [self.nodes[index] for index in sorted(made)], sorted(leaves)

    def evaluate(self, roots: Sequence[int], given: Arrays) -> list[Any]:
        """On JAX's arrays."""
        known = self.fixed | given
        for node in self.ancestors(roots, given.__contains__)[0]:
            found = node.apply(*(known[var] for var in node.operands))
            known.update(zip(node.results, found, strict=True))
        return [known[var] for var in roots]


def of_some(function: Callable[..., Any], args: Sequence[Any], wanted: Sequence[bool]) -> Any:
    """The function of those of its arguments that are `wanted`, and those arguments."""
    places = [place for place, wants in enumerate(wanted) if wants]

    def partial(*some: Any) -> Any:
        return function(*(dict(enumerate(args)) | dict(zip(places, some, strict=True))).values())

    return partial, [args[place] for place in places]
