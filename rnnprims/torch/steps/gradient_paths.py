"""To autograd, each result of a recurrence follows from each input. In the loop it may not, and a
weight that the loss does not reach has no gradient, so that an optimiser neither decays nor moves
it. A gradient of zeros would not do."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from rnnprims.torch import context
from rnnprims.torch.steps.recording import LEAVES, AtenNode, ancestors
from rnnprims.torch.steps.spans import Spans


class GradientPaths:
    """Node i is leaf i of the old carry. With lengths, a new leaf also follows from its old one,
    which a row with no steps keeps.

    Args:
        carry, ys: the nodes of the step's results.
        outputs: those of the kernels' outputs.
        states: the leaves of the carry that the kernels return.
        given: the node, if any, of each tensor that they take.
    """

    def __init__(
        self, nodes: list[AtenNode], carry: list[int], ys: list[int], outputs: list[int],
        states: list[int], given: list[int | None],
    ) -> None:  # fmt: skip
        reach = functools.cache(functools.partial(_reached, nodes, carry))
        self._n_carry, self._n_outputs, self._given = len(carry), len(outputs), given
        leaves = ([i for i in reach(index) if nodes[i].op in LEAVES] for index in carry + ys)
        # The step's results that reach only leaves of init, each with those.
        self._from_init = {
            place: found
            for place, found in enumerate(leaves)
            if max(found, default=-1) < len(carry)
        }
        self._states = states
        self._reaches = [*map(reach, outputs), *(reach(carry[leaf]) for leaf in states)]
        tracked = {index for index in given if index is not None and nodes[index].needs_grad}
        self._is_dense = all(tracked <= each for each in self._reaches)

    def prune(
        self, outputs: Sequence[Tensor], states: Sequence[Tensor], leaves: list[Tensor],
        spans: Spans,
    ) -> None:  # fmt: skip
        """Has the kernels' backward give None for what no incoming gradient reaches. Hooks
        would be called with that None, and compiled autograd adds it, so those get zeros."""
        if self._is_dense or not isinstance(function := outputs[0].grad_fn, BackwardCFunction):
            return
        # Autograd's graph does not show the hooks of a computed tensor.
        if any(leaf.grad_fn and context.has_gradient_hooks(leaf) for leaf in leaves):
            return
        results = *outputs[: self._n_outputs], *states[: len(self._states)]
        numbers = [result.output_nr for result in results]
        kept = [*zip(numbers[self._n_outputs :], self._states, strict=True)]

        edges = [edge for edge, _ in function.next_functions]
        nodes = *self._given, None  # a mask of the padding may follow what is given

        def pruned(found: Any, incoming: Any) -> Any:
            if context.is_autograd_compiled():
                return found
            pairs = zip(numbers, self._reaches, strict=True)
            reached = set[int]().union(*(each for n, each in pairs if incoming[n] is not None))
            if spans.lengths is not None:
                reached.update(leaf for n, leaf in kept if incoming[n] is not None)
            return tuple(
                g if g is None or node in reached or _leads_to_hooks(edge) else None
                for g, node, edge in zip(found, nodes, edges, strict=False)
            )

        function.register_hook(pruned)

    def detach(self, results: list[Tensor], init: Sequence[Tensor], spans: Spans) -> None:
        """Those of the step's results that reach nothing which needs a gradient."""
        for place, reached in self._from_init.items():
            if place < self._n_carry and spans.lengths is not None:
                reached = [*reached, place]
            if results[place].grad_fn and not any(init[i].requires_grad for i in reached):
                results[place] = results[place].detach()


def _leads_to_hooks(edge: Any) -> bool:
    """Whether a None along this edge would reach a weight's or a module's hook. The search ends
    at a Function, such as an earlier scan's, which takes None for zeros."""
    pending, seen = [edge], {None, edge}
    for function in pending:  # which grows
        weight = getattr(function, "variable", None)
        if "BackwardHook" in function.name() or (
            weight is not None and context.has_gradient_hooks(weight)
        ):
            return True
        if not isinstance(function, BackwardCFunction):
            pending += (new := {each for each, _ in function.next_functions} - seen)
            seen |= new
    return False


def _reached(nodes: list[AtenNode], carry: list[int], result: int) -> set[int]:
    """The nodes that the result's gradient comes to, over any number of steps."""
    roots, found = [result], set[int]()
    while True:
        every = ancestors(nodes, roots, lambda index: nodes[index].needs_grad)
        if (tracked := {index for index in every if nodes[index].needs_grad}) == found:
            return found
        roots, found = [result, *(carry[i] for i in tracked if i < len(carry))], tracked
