"""A recurrent product for a tile of rows, with K split across neighbouring lanes of a warp.

Lane i of a group takes vectors i, i + lanes, ... of K, for a few units and all their slots. So a
group reads the operand in one run without bank conflicts, and the other groups read the same run.
The accumulators are then reduced so that each *item*, a row and a unit, ends in a lane of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.kernels.formats import NumberFormat

Accumulators = tuple[tuple[Any, ...], ...]  # by item, row by row, and then by slot


class Lanes(NamedTuple):
    """A group of lanes, and the tile that it computes. All fields but `slots` are powers of two,
    and `rows * units <= size`."""

    size: int  # lanes in a group
    rows: int
    units: int
    slots: int

    @property
    def loaded_rows(self) -> int:
        """The rows of the operand that one thread reads."""
        return self.rows

    @property
    def accumulators(self) -> int:
        return self.rows * self.units * self.slots

    @property
    def partial_bytes(self) -> int:
        """The shared memory that `reduce` needs."""
        return 0

    def k_lane(self, thread: Any) -> Any:
        """The thread's place among those that split K."""
        return thread % self.size

    def operand_rows(self, thread: Any) -> list[Any]:
        return list(range(self.rows))

    def as_factor(self, value: Any) -> Any:
        """A value of the operand, as `multiply` takes it."""
        return value

    def zeros(self, form: NumberFormat) -> Accumulators:
        return ((form.zero,) * self.slots,) * (self.rows * self.units)

    def first_unit(self, thread: Any) -> Any:
        """The first unit of the thread's group, counted within the block."""
        return thread // self.size * self.units

    def item(self, thread: Any) -> tuple[Any, Any, Any]:
        """The row in the tile and the unit in the block whose results this thread holds after
        `reduce`, and whether it is the first of the lanes that hold them."""
        copies = self.size // (self.rows * self.units)
        item = thread % self.size // copies
        return item // self.units, self.first_unit(thread) + item % self.units, thread % copies == 0

    def multiply(
        self, form: NumberFormat, acc: Accumulators, weights: Sequence[Any], operands: Sequence[Any]
    ) -> Accumulators:
        """Adds one vector of K: `weights` by unit and then slot, `operands` by row."""
        weights = [form.widen(vector) for vector in weights]
        return tuple(
            tuple(
                form.dot(weights[item % self.units * self.slots + slot], operand, total)
                for slot, total in enumerate(totals)
            )
            for item, totals in enumerate(acc)
            for operand in [operands[item // self.units]]
        )

    def reduce(self, acc: Accumulators, thread: Any, partials: int = 0) -> tuple[Any, ...]:
        """A butterfly reduction that returns the slots of this thread's item. While a lane has
        several items, it gives half of them to its partner, so each level shuffles half as many
        values as the one before."""
        totals, distance = [total for item in acc for total in item], self.size // 2
        while distance:
            kept = given = totals
            if len(totals) > self.slots:
                upper = (thread & distance) != 0
                pairs = list(zip(totals, totals[len(totals) // 2 :], strict=False))
                kept = [ptx.select(upper, high, low) for low, high in pairs]
                given = [ptx.select(upper, low, high) for low, high in pairs]
            totals = [a + b for a, b in zip(kept, ptx.exchange(given, distance), strict=True)]
            distance //= 2
        return tuple(totals)
