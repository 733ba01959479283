"""Products on the tensor cores, and their use in the persistent kernels.

A warp is eight *quads* of four lanes. In `mma.sync`, quad q holds row q and row q + 8 of the left
factor and column q of the right one, and its lanes divide K. Both factors are divided alike, and
the order of K does not matter to a dot product. So a lane may hold any values of K, if it holds the
same ones of both factors: here, those of a vector that it has loaded. Lane i of quad q gets columns
2 i and 2 i + 1 of its rows of the result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.ptx import WARP

QUAD, QUADS = 4, 8
Matrix = tuple[tuple[Any, ...], ...]


def quad_and_lane(thread: Any) -> tuple[Any, Any]:
    return thread % WARP // QUAD, thread % QUAD


def interleave(rows: Sequence[Any]) -> list[tuple[Any, ...]]:
    """A lane's rows of the left factor as fragments: two words of K from each of two rows.
    `mma.sync` wants a fragment in neighbouring registers, so weights are kept in this order.

    A last, lone row must have four words, and fills both halves of its one fragment. Zeros in the
    other half would take as many registers as the weights do.
    """
    fragments = []
    for first in range(0, len(rows), 2):
        words = [word for row in rows[first : first + 2] for word in row]
        half = len(words) // 2
        mixed = [word for pair in zip(words[:half], words[half:], strict=True) for word in pair]
        fragments += [tuple(mixed[start : start + 4]) for start in range(0, len(mixed), 4)]
    return fragments


def multiply_factors(dtype: str, acc: Matrix, left: Sequence[Any], right: Sequence[Any]) -> Matrix:
    """Returns `acc` plus the products of this lane's rows, which `left` has interleaved, and its
    columns, `right`.

    Each row and column has the same even number of words from `ptx.round_factors`, and a *turn*
    takes two of them. `acc` has a row for each row, and two columns for each of `right`.
    """
    totals, unused, turns = [list(row) for row in acc], (np.float32(0),) * 2, len(right[0]) // 2
    tiles = [(i, j) for i in range(0, len(acc), 2) for j in range(0, 2 * len(right), 2)]
    for turn in range(turns):
        fragments, owners = [], []
        for i, j in tiles:
            rows: tuple[int | None, ...]
            if i + 1 < len(acc):
                a, rows = left[i // 2 * turns + turn], (i, i + 1)
            else:  # each turn keeps one half of a lone row's result
                a, rows = left[-1], (None, i) if turn else (i, None)
            c = [e for row in rows for e in (unused if row is None else totals[row][j : j + 2])]
            fragments.append((a, right[j // 2][2 * turn : 2 * turn + 2], c))
            owners.append(rows)
        for (_, j), rows, result in zip(tiles, owners, ptx.mma(dtype, fragments), strict=True):
            for row, pair in zip(rows, (result[:2], result[2:]), strict=True):
                if row is not None:
                    totals[row][j : j + 2] = pair
    return tuple(map(tuple, totals))


class Warps(NamedTuple):
    """A recurrent product for a tile of rows, in the place of `Lanes`.

    The weights are the left factor, and a quad holds all slots of a few units. The rows are the
    right one, eight at a time. Neighbouring warps split K, and add up their results through shared
    memory, so that each *item*, a row and a unit, ends in a thread of its own.
    """

    size: int  # the lanes that split K: a quad from each of those warps
    rows: int  # a multiple of 8, and `rows * units <= size`
    units: int
    slots: int
    threads: int
    dtype: str  # of the factors

    @property
    def splits(self) -> int:
        return self.size // QUAD

    @property
    def block_units(self) -> int:
        return self.threads // self.size * self.units

    @property
    def loaded_rows(self) -> int:
        """The rows of the operand that one thread reads."""
        return self.rows // QUADS

    @property
    def accumulators(self) -> int:
        return 2 * self.loaded_rows * (self.units * self.slots + self.units * self.slots % 2)

    @property
    def partial_bytes(self) -> int:
        """The shared memory that `reduce` needs."""
        return self._partial(self.splits, 0, 0, 0)

    def _partial(self, split: Any, slot: int, row: Any, unit: Any) -> Any:
        # The padding puts the rows that a quad's lanes store in different banks.
        return (((split * self.slots + slot) * self.rows + row) * (self.block_units + 4) + unit) * 4

    def as_factor(self, value: Any) -> Any:
        if self.dtype == "tf32":
            return ptx.round_factors(self.dtype, [value])[0]
        return ptx.to_half(self.dtype, value)

    def zeros(self, form: object) -> Matrix:
        return ((np.float32(0),) * 2 * self.loaded_rows,) * (self.units * self.slots)

    def k_lane(self, thread: Any) -> Any:
        return thread // WARP % self.splits * QUAD + thread % QUAD

    def first_unit(self, thread: Any) -> Any:
        return (thread // (WARP * self.splits) * QUADS + quad_and_lane(thread)[0]) * self.units

    def operand_rows(self, thread: Any) -> list[Any]:
        return [quad_and_lane(thread)[0] + first for first in range(0, self.rows, QUADS)]

    def item(self, thread: Any) -> tuple[Any, Any, Any]:
        row = thread // self.block_units
        return row % self.rows, thread % self.block_units, row < self.rows

    def multiply(
        self, form: object, acc: Matrix, weights: Sequence[Any], operands: Sequence[Any]
    ) -> Matrix:
        """Both are rounded, and the `weights` are interleaved."""
        return multiply_factors(self.dtype, acc, weights, operands)

    def reduce(self, acc: Matrix, thread: Any, partials: int) -> tuple[Any, ...]:
        """Returns the slots of this thread's item. The block must pass a barrier before the next
        use of the shared memory at `partials`."""
        split, lane, unit = thread // WARP % self.splits, thread % QUAD, self.first_unit(thread)
        ours = self._partial(split, 0, 2 * lane, unit) + partials
        for index, totals in enumerate(acc):
            own, slot = divmod(index, self.slots)
            for column, total in enumerate(totals):
                row = column // 2 * QUADS + column % 2
                ptx.store_shared(ours + self._partial(0, slot, row, own), total)
        ptx.sync_threads()
        row, unit, _ = self.item(thread)
        ours, sums = self._partial(0, 0, row, unit) + partials, []
        for slot in range(self.slots):
            places = (ours + self._partial(split, slot, 0, 0) for split in range(self.splits))
            first, *others = (ptx.load_shared(np.float32, place) for place in places)
            sums.append(sum(others, first))
        return tuple(sums)
