"""The kinds of ATen operator, and PyTorch's casts. `cells.functions` has the elementwise ones."""

import math

import torch

from rnnprims import cells
from rnnprims.cells import functions, where
from rnnprims.cells.expr import Expr
from rnnprims.cells.functions import Rule, shortened, signed
from rnnprims.torch.context import is_any_autocast_enabled

# These only move elements, so they run on the tags as they stand.
VIEWS = {
    "view", "_unsafe_view", "reshape", "_reshape_alias", "t", "transpose", "permute", "squeeze",
    "unsqueeze", "expand", "repeat", "alias", "clone",
}  # fmt: skip
MOVES = VIEWS | {
    "slice", "select", "narrow", "split", "unsafe_split", "split_with_sizes", "unbind", "getitem",
    "unsafe_split_with_sizes", "cat", "stack", "flip", "roll", "unfold", "diagonal", "overwritten",
    "slice_scatter", "select_scatter", "replication_pad1d", "reflection_pad1d",
}  # fmt: skip
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "embedding"}
BILINEAR = (1, 3), (0,), (1, 2), (2, 3)  # the axes with which nn.Bilinear calls `_trilinear`
PERIODIC = {"sin", "cos", "tan", "remainder", "fmod"}


def narrowed(wide: torch.dtype, narrow: torch.dtype, x: Expr) -> Expr:
    """The nearest number of a narrower type. Its gradient is rounded too."""
    form, lost = torch.finfo(narrow), torch.finfo(narrow).eps / torch.finfo(wide).eps

    def rounded(x: Expr) -> Expr:
        scale, shift = where(abs(x) > 1, 2.0**-32, 1), 1.5 * form.tiny * lost
        near = where(abs(x) < form.tiny, x + shift - shift, shortened(x * scale, lost) / scale)
        return where(abs(near) <= form.max, signed(abs(near), x), x * math.inf)

    return cells.custom_gradient(rounded(x), (x, rounded))


def is_rounding(source: torch.dtype, target: torch.dtype) -> bool:
    """Of a cast. Autocast's only save time, so a cell leaves them out."""
    is_half = target in (torch.float16, torch.bfloat16)
    return is_half and source is not target and not is_any_autocast_enabled()


def elementwise(dtype: torch.dtype) -> dict[str, Rule]:
    return functions.elementwise(str(dtype).removeprefix("torch."))
