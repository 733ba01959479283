"""With `lengths`, proves that PyTorch's nodes keep the rows of the batch apart.

A tensor is *free* if it follows from no row of the carry or of x. Any other has its rows along one
axis, and may meet only the operators here, which are known to work across other axes alone.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnprims.torch.steps import refusal, rules
from rnnprims.torch.steps.recording import AtenNode, Ref, StepRecorder, ancestors, getitem, name_of
from rnnprims.torch.steps.refusal import Line, Refusal
from rnnprims.torch.steps.spans import RowAxis

_ELEMENTWISE = {
    *rules.elementwise(torch.float32), "_to_copy", "log_sigmoid_forward", "mse_loss", "huber_loss",
    "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "complex",
    "polar", "conj",
}  # fmt: skip
_ALONG_DIM = {
    "sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "linalg_vector_norm",
    "any", "all", "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "median", "mode",
    "kthvalue", "topk", "sort", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "glu",
    "logsumexp", "_softmax", "_log_softmax", "_safe_softmax", "gather", "scatter", "scatter_add",
    "scatter_reduce", "index_select", "count_nonzero", "_fft_r2c", "_fft_c2r", "_fft_c2c",
}  # fmt: skip
FACTORS = {"mm": "ik kj ij", "bmm": "bik bkj bij", "mv": "ik k i"}
FACTORS |= {"addmm": FACTORS["mm"], "baddbmm": FACTORS["bmm"], "addmv": FACTORS["mv"]}
# How many of the last axes they work across, or None for all but the first; and how many of their
# operands have the axes before those.
_ALONG_LAST: dict[str, Any] = {
    name: rule
    for names, rule in {
        "convolution native_group_norm native_batch_norm cudnn_batch_norm im2col": (None, 1),
        "nll_loss_forward nll_loss2d_forward grid_sampler_2d": (None, 2),
        "_thnn_fused_lstm_cell _thnn_fused_gru_cell": (1, 3),
        "upsample_nearest1d upsample_linear1d": (1, 1),
        "tril triu avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d "
        "upsample_nearest2d upsample_bilinear2d reflection_pad2d replication_pad2d": (2, 1),
        "linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular cholesky_solve "
        "_linalg_det _linalg_slogdet _linalg_eigh _linalg_svd linalg_qr linalg_matrix_exp "
        "_cdist_forward": (2, 2),
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
        "_scaled_dot_product_flash_attention": (2, 4),
    }.items()
    for name in names.split()
}
_MOVES = rules.MOVES - {"getitem"} | {"constant_pad_nd", "diag_embed"}


class RowProof:
    """Attributes:
    axes: by node, where its rows lie. Free ones are left out.
    meetings: by node, the free tensors that give each row a part of its own there, and where
        those parts lie. They are operands, or the result if the node only moves elements.
    """

    def __init__(self, nodes: Sequence[AtenNode], lines: Sequence[list[Line]], batch: int) -> None:
        self._nodes, self._lines, self._batch = nodes, lines, batch
        self.axes = {i: RowAxis() for i, node in enumerate(nodes) if node.op == "x" and node.shape}
        self.meetings: dict[int, dict[int, RowAxis]] = {}

    def _refusal(self, index: int) -> Refusal:
        what = "may mix the rows of the batch, which have other `lengths`"
        return Refusal(what, refusal.MIXING[1], self._lines[index])

    def _labels(self, shape: torch.Size, where: RowAxis | None) -> Tensor:
        """Each element's row, from 1 up. A free one has 0."""
        if where is None:
            return torch.zeros(shape, dtype=torch.int32)
        rows = torch.arange(shape[where.axis], dtype=torch.int32) // where.run % self._batch + 1
        return rows.view(-1, *[1] * (len(shape) - where.axis - 1)).expand(shape).contiguous()

    def locate(self, index: int, labels: Tensor) -> None:
        for axis, size in enumerate(labels.shape):
            for run in (n for n in range(1, size + 1) if size % (n * self._batch) == 0):
                expected = self._labels(labels.shape, where := RowAxis(axis, run))
                if ((labels == expected) | (labels == 0)).all():
                    self.axes[index] = where
                    return
        raise self._refusal(index)

    def require(self, index: int, order: Tensor) -> None:
        """That each row of `order` has the places of that row's elements, or of free ones."""
        if index in self.axes:
            labels = self._labels(self._nodes[index].shape, self.axes[index]).flatten()
            if (labels[order] != torch.arange(len(order))[:, None] + 1).any():
                raise self._refusal(index)

    def require_leading(self, indices: Iterable[int]) -> None:
        """That a first axis of length N is that of the rows."""
        for index in indices:
            if (shape := self._nodes[index].shape)[:1] == (self._batch,):
                self.require(index, torch.arange(shape.numel()).view(self._batch, -1))

    def follow(self, indices: Iterable[int]) -> None:
        """A node of several results is followed to each that is used."""
        for index in (i for i in indices if (self._nodes[i].shape or ()).count(0) == 0):
            node = self._nodes[index]
            maker = node.args[0].index if node.op is getitem else index
            operands = self._nodes[maker].operands()
            if node.shape is None or self.axes.keys().isdisjoint(operands):
                continue
            if name_of(self._nodes[maker].op) in _MOVES:
                self._move(index, self._nodes[maker])
                if not self.axes.keys() >= {*operands}:
                    self.meetings[index] = {index: self.axes[index]}
            else:
                self._compute(index, maker)

    def _move(self, index: int, maker: AtenNode) -> None:
        def labels(value: Any) -> Any:
            if type(value) is not Ref:
                return tuple(map(labels, value)) if type(value) is tuple else value
            if value.is_number:
                return 0
            return self._labels(self._nodes[value.index].shape, self.axes.get(value.index))

        node, name, args = self._nodes[index], name_of(maker.op), labels(maker.args)
        if "view" in name or "reshape" in name:
            if args[0].numel() != node.shape.numel():  # as another dtype
                raise self._refusal(index)
            return self.locate(index, args[0].reshape(node.shape))
        moved = maker.op(*args[: 2 if name == "constant_pad_nd" else None], **dict(maker.keywords))
        self.locate(index, moved if node is maker else moved[node.args[1]])

    def _compute(self, index: int, maker: int) -> None:
        node, shape = self._nodes[maker], self._nodes[index].shape
        operands = [(i, self._nodes[i]) for i in node.operands()]
        # For each operand, the axis that goes to each of the result's, if it is as long.
        sources = [
            {to: axis for axis, to in goes.items() if each.shape[axis] == shape[to]}
            for position, (_, each) in enumerate(operands)
            for goes in [_axes(node, [each for _, each in operands], position, len(shape))]
        ]
        found = {
            next((RowAxis(to, where.run) for to, a in source.items() if a == where.axis), None)
            for (i, _), source in zip(operands, sources, strict=True)
            if (where := self.axes.get(i))
        }
        if len(found) > 1 or (where := found.pop()) is None:
            raise self._refusal(maker)
        self.axes[index] = where
        free = [
            (i, source.get(where.axis))
            for (i, _), source in zip(operands, sources, strict=True)
            if i not in self.axes
        ]
        if len({*free}) > len(dict(free)):  # one tensor in two parts
            raise self._refusal(maker)
        self.meetings[maker] = {i: RowAxis(axis, where.run) for i, axis in free if axis is not None}


def prove_alike(recording: StepRecorder, results: list[int], batch: int) -> None:
    """That a whole step keeps rows apart, and does the same to each."""
    nodes, proof = recording.nodes, RowProof(recording.nodes, recording.lines, batch)
    proof.axes |= {index: RowAxis() for index, node in enumerate(nodes) if node.op == "carry"}
    proof.follow(ancestors(nodes, results))
    proof.require_leading(results)

    def varies(index: int, axis: int) -> bool:
        """Of a free tensor, along an axis that is counted from the end. Noise does not count."""
        node, name = nodes[index], name_of(nodes[index].op)
        if (
            name in ("full", "draw")
            or node.shape[axis:][:1] in ((), (1,))
            or -axis > len(node.shape)
        ):
            return False
        is_aligned = name in _ELEMENTWISE or name in ("expand", "clone")
        return not is_aligned or any(varies(each, axis) for each in node.operands())

    for index, met in proof.meetings.items():
        for each, where in met.items():
            free = {*nodes[index].operands()} - proof.axes.keys() if each == index else {each}
            if any(varies(i, where.axis - len(nodes[each].shape)) for i in free):
                what = "has a constant for each row, so `lengths` would be unsafe in a Python loop"
                raise Refusal(what, "Put it in the carry", recording.lines[index])


def _axes(node: AtenNode, operands: list[AtenNode], position: int, rank: int) -> dict[int, int]:
    """The axes of one operand that the operator does not work across, each with its place in a
    result of this rank."""
    name, own = name_of(node.op), len(operands[position].shape)
    given, tags = _arguments_of(node)

    def broadcast(end: int = rank) -> dict[int, int]:
        return {axis: axis + end - own for axis in range(own) if axis + end >= own}

    def leading(count: int) -> dict[int, int]:
        return {axis: axis for axis in range(min(own, rank)) if axis < count}

    if name in _ELEMENTWISE or (torch.Tag.pointwise in tags and name not in _ALONG_DIM):
        return broadcast()
    if letters := FACTORS.get(name):
        *factors, result = letters.split()
        if position < len(operands) - 2:
            return broadcast()
        axes = enumerate(factors[position - len(operands)])
        return {axis: result.index(letter) for axis, letter in axes if letter in result}
    if name in _ALONG_DIM:
        dims = given.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(own)
        if position and name in ("gather", "index_select"):
            return broadcast(rank if name == "gather" else dims[0] % max(rank, 1) + 1)
        kept = [axis for axis in range(own) if axis not in dims and axis - own not in dims]
        return dict(zip(kept, kept if rank == own else range(rank), strict=False))
    if name == "_trilinear" and node.args[3:7] == rules.BILINEAR:
        return leading(position != 1)
    if name in ("view_as_real", "view_as_complex"):
        return leading(own)
    if name == "embedding":
        return leading(own) if position else {}
    if name in ("index", "index_put"):
        used = [axis for axis, each in enumerate(node.args[1]) if each is not None]
        if name == "index_put":
            is_mask = operands[1].dtype is torch.bool and used == [0] and not operands[2].shape
            return leading(own if is_mask else 0 if position else used[0])
        if used[-1] - used[0] >= len(used) or any(o.dtype is torch.bool for o in operands[1:]):
            return leading(used[0]) if len(used) == 1 and not position else {}
        if position:
            return broadcast(rank - (len(operands[0].shape) - used[-1] - 1))
        return leading(used[0]) | {a: to for a, to in broadcast().items() if a > used[-1]}
    if "normalized_shape" in given and name in ("native_layer_norm", "_fused_rms_norm"):
        return leading(own - len(given["normalized_shape"]))
    last, count = _ALONG_LAST.get(name, (0, 0))
    most = max(len(each.shape) for each in operands)
    if position >= count or given.get("training"):
        return {}
    is_vector = name == "_linalg_solve_ex" and operands[1].shape == operands[0].shape[:-1]
    return leading(1 if last is None else most - last if own == most or is_vector else 0)


def _arguments_of(node: AtenNode) -> tuple[dict[str, Any], Sequence[Any]]:
    """By name, with their defaults; and the operator's tags."""
    op = node.op
    if hasattr(op, "overloads"):  # of one that worked in place
        op = getattr(op, op.overloads()[0])
    formal = op._schema.arguments if hasattr(op, "_schema") else ()
    given = {each.name: each.default_value for each in formal}
    given |= dict(zip(given, node.args, strict=False)) | dict(node.keywords)
    return given, getattr(op, "tags", ())
