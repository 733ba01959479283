"""The validated problem: what to compute, and nothing about how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from rnnprims.cells import digest, is_built_in
from rnnprims.cells.base import Cell, Traced, trace
from rnnprims.cells.gru import Gru
from rnnprims.cells.lstm import Lstm
from rnnprims.cells.matrix import Phase
from rnnprims.cells.program import Interface, Link, Part, Program, with_rounded_output
from rnnprims.cells.standard import StandardCell
from rnnprims.cells.trace import NetworkSizes
from rnnprims.conf.static import Quantization
from rnnprims.runtime import options

DIRECTIONS = ("l2r", "r2l", "bi_concat", "bi_sum")
MERGES = ("each_layer", "last_layer")
DTYPES = ("float32", "float64")
INTEGER_DTYPES = ("int8", "int16")
NARROW_DTYPES = ("bfloat16", "float16", *INTEGER_DTYPES)
DTYPE_BYTES = {"int8": 1, "int16": 2, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
FPMATHS = ("strict", "tf32", "bf16")
MAX_LAYERS = 4096
MAX_INTEGER_K = 2**17 - 1  # products of int8 reach 2**14, and are summed in 32 bits
# Rows and columns of int16 are scaled to this Euclidean norm at most. Rounding adds up to
# sqrt(K) / 2, which leaves both below sqrt(2**31), so by Cauchy-Schwarz no sum can overflow.
INT16_NORM = 46_000


@dataclass(frozen=True)
class RnnDesc(options.Checked):
    """A recurrent network and the largest input that it will see, checked and immutable.

    x is (T, N, C), y is (T, N, `output_size`), and each state is (L * D, N, one of `state_sizes`).

    Args:
        cell: an instance of a `rnnprims.cells.Cell`.
        input_size, hidden_size, num_layers: C, the width of x; H, the hidden units; and L.
        direction: "l2r", "r2l", "bi_concat" or "bi_sum".
        merge: whether two directions join after "each_layer", or only after the "last_layer".
        steps, batch: the largest T and N. A call may bring less.
        bias: whether the weights have a bias.
        skip_input: the first layer has no input weights, and adds x to every gate.
        batch_first: x and y are (N, T, width) rather than (T, N, width).
        dropout: in training, the fraction of values that are zeroed between layers.
        dtype: "float32" or "float64", for data and arithmetic.
        weights_dtype: for float32 inference, the type in which the matrices are kept:
            "bfloat16", "float16", "int8" or "int16", or a list with a type for each layer. The
            rows that integers multiply are scaled and rounded at run time. It reads back as a
            tuple of L names, or None if all are `dtype`.
        input_weights_dtype: a wider type for the matrices that multiply x in the first layer, such
            as `layer`. It is None, and reads back so, if they have the type of the rest of it.
        quantization: oneDNN's static int8 scheme.
        fpmath: "tf32" or "bf16" allow float32 products to round their factors that far, where
            that is faster. Sums and states stay in float32. `print(pd)` says what runs.
        data_dtype: "bfloat16" gives that type to a float32 primitive's x, y and h. The other
            states and all gradients stay in float32, as in oneDNN.
    """

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int = options.checked(1, options.integer, 1, MAX_LAYERS)
    _: KW_ONLY
    direction: str = options.checked("l2r", options.choice, DIRECTIONS)
    merge: str = options.checked("each_layer", options.choice, MERGES)
    steps: int = options.checked(1, options.integer, 0)
    batch: int = options.checked(1, options.integer, 0)
    bias: bool = options.checked(True, options.flag)
    skip_input: bool = options.checked(False, options.flag)
    batch_first: bool = options.checked(False, options.flag)
    dropout: float = options.checked(0.0, options.real, 0, 1)
    dtype: str = options.checked("float32", options.dtype_name, DTYPES)
    weights_dtype: str | Sequence[str] | None = None
    input_weights_dtype: str | None = None
    quantization: Quantization | None = None
    fpmath: str = options.checked("strict", options.choice, FPMATHS)
    data_dtype: str | None = None
    _programs: tuple[Program, ...] = field(init=False, repr=False, compare=False)
    _training_programs: tuple[Program, ...] = field(init=False, repr=False, compare=False)
    _equations: tuple[object, ...] = field(init=False, repr=False)  # a user's cell may change

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Cell):
            raise TypeError(f"cell: expected a cell such as cells.Lstm(), found {self.cell!r}")
        options.settle(self, input_size=options.integer("input_size", self.input_size, 1))
        options.settle(self, hidden_size=options.integer("hidden_size", self.hidden_size, 1))
        super().__post_init__()
        if self.skip_input and self.input_size != self.hidden_size:
            raise ValueError(
                f"skip_input: expected input_size to equal hidden_size ({self.hidden_size}), "
                f"found {self.input_size}"
            )
        one_way = self.num_directions == 1
        if one_way and isinstance(self.cell, StandardCell) and self.cell.reverse_activations:
            raise ValueError(
                f"reverse_activations: expected a bidirectional network, found {self.direction}"
            )
        programs = self._traced(training=False)
        training = self._traced(True) if any(p.asks_for_training for p in programs) else ()
        if training and _signature(training[0]) != _signature(programs[0]):
            raise ValueError("cell: training and inference must have the same weights and inputs")
        if self.quantization is not None:
            self._check_static_scheme(self.quantization, programs[0])
            grid = self.quantization.data_scale, self.quantization.data_shift
            programs = tuple(with_rounded_output(program, *grid) for program in programs)
        equations = tuple(
            (p.listing, p.scalars, p.vectors, p.projection_size, *wiring_of(p))
            for p in programs + training
        )
        options.settle(self, _programs=programs, _training_programs=training or programs)
        options.settle(self, _equations=equations, weights_dtype=self._checked_weights_dtype())
        options.settle(self, input_weights_dtype=self._checked_input_weights_dtype())
        options.settle(self, data_dtype=self._checked_data_dtype())
        self._check_sizes(programs[0])
        if self.dropout and self.num_layers == 1:
            options.warn_if_made_by_user(
                f"dropout: {self.dropout} has no effect with num_layers=1, since it acts between "
                "layers. For dropout within a cell, see step.dropout"
            )

    def _traced(self, training: bool) -> tuple[Program, ...]:
        sizes = NetworkSizes(self.input_size, self.hidden_size, self.bias)
        programs = tuple(
            trace(self.cell, bool(d), training, sizes) for d in range(self.num_directions)
        )
        if len({_structure(program) for program in programs}) > 1:
            raise ValueError("cell: both directions must have the same products and weights")
        return programs

    def _check_sizes(self, program: Program) -> None:
        if program.interface:
            self._check_general(program.interface)
            return
        if not self.weight_shapes(0):
            raise ValueError(
                f"skip_input: expected a bias with it, since {self.cell!r} has no other weights"
            )
        if self.hidden_size % program.heads:
            raise ValueError(
                f"hidden_size: expected a multiple of the cell's {program.heads} heads, "
                f"found {self.hidden_size}"
            )
        if program.find_part("x") is None:
            return
        for layer in range(min(self.num_layers, 2)):
            if (width := self.layer_input_size(layer)) != self.state_size:
                raise ValueError(
                    f"{'direction' if layer else 'input_size'}: expected each layer's input to be "
                    f"as wide as h ({self.state_size}), since {self.cell!r} uses step.x; "
                    f"found {width} in layer {layer}"
                )

    def _check_general(self, interface: Interface) -> None:
        cell, plain = repr(self.cell), dict[str, object](skip_input=False, data_dtype=None)
        one_way = "l2r" if self.num_directions > 1 else self.direction
        if len(interface.output_sizes) > 1:
            plain |= {"num_layers": 1, "direction": one_way}
        if self._programs[0].phases:
            plain |= {"direction": one_way, "dropout": 0.0, "weights_dtype": None}
        for name, value in plain.items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"{name}: expected {value} for {cell}, found {getattr(self, name)}"
                )
        if self.num_layers > 1 and (width := self.layer_input_size(1)) != self.input_size:
            raise ValueError(
                f"num_layers: expected 1, since {cell} is made for an input of {self.input_size} "
                f"and a second layer would get {width}"
            )

    def _check_static_scheme(self, scheme: Quantization, program: Program) -> None:
        if not isinstance(scheme, Quantization):
            raise TypeError(f"quantization: expected a Quantization, found {scheme!r}")
        cell = self.cell
        lstm = type(cell) is Lstm and not cell.proj_size
        gru = type(cell) is Gru and not (cell.linear_before_reset or program.side_inputs)
        if not (lstm or gru) or self.skip_input:
            raise ValueError(
                "quantization: expected an LSTM without projection or a classic GRU, with input "
                f"weights; found {cell!r}" + " and skip_input" * self.skip_input
            )
        if len(scheme.weights_scales) not in (1, count := program.n_gates * self.hidden_size):
            raise ValueError(
                f"weights_scales: expected 1 or {count}, found {len(scheme.weights_scales)}"
            )

    def _checked_weights_dtype(self) -> tuple[str, ...] | None:
        """A type for each layer, or None if all are `dtype`."""
        given = self.weights_dtype
        if given is None:
            given = "int8" if self.quantization else self.dtype
        listed = given if isinstance(given, tuple | list) else [given] * self.num_layers
        if len(listed) != self.num_layers:
            raise ValueError(f"weights_dtype: expected {self.num_layers}, found {len(listed)}")
        allowed = ("int8",) if self.quantization else (self.dtype, *NARROW_DTYPES)
        dtypes = tuple(options.dtype_name("weights_dtype", each, allowed) for each in listed)
        if set(dtypes) == {self.dtype}:
            return None
        if self.dtype != "float32":
            raise ValueError(f"dtype: expected float32 for narrow weights, found {self.dtype}")
        k = max(
            self.input_size,
            self.hidden_size,
            2 * self.state_size,
            *self.state_sizes,
            *(p.width for p in self._programs[0].parts),
        )
        for name in set(INTEGER_DTYPES) & set(dtypes) if k > MAX_INTEGER_K else ():
            raise ValueError(f"weights_dtype: {name} sums {MAX_INTEGER_K} terms at most, not {k}")
        return dtypes

    def _checked_input_weights_dtype(self) -> str | None:
        if self.input_weights_dtype is None:
            return None
        rest, allowed = self.layer_dtype(0), [self.layer_dtype(0)]
        if self._programs[0].input_matrices and not (self.skip_input or self.quantization):
            allowed += [
                d for d in (*NARROW_DTYPES, self.dtype) if DTYPE_BYTES[d] > DTYPE_BYTES[rest]
            ]
        name = options.dtype_name("input_weights_dtype", self.input_weights_dtype, allowed)
        return None if name == rest else name

    def _checked_data_dtype(self) -> str | None:
        """None if it is `dtype`."""
        if self.data_dtype is None:
            return None
        name = options.dtype_name("data_dtype", self.data_dtype, (self.dtype, "bfloat16"))
        if name == "bfloat16" and (self.dtype != "float32" or has_integer_weights(self)):
            raise ValueError(
                "data_dtype: expected float32 or 16-bit float weights with bfloat16 data, found "
                + ", ".join(dict.fromkeys(self.weights_dtype or [self.dtype]))
            )
        return None if name == self.dtype else name

    def layer_dtype(self, layer: int) -> str:
        """The type of this layer's matrices, but for `input_weights_dtype`."""
        return self.weights_dtype[layer] if self.weights_dtype else self.dtype

    @property
    def num_directions(self) -> int:
        """D: 2 for "bi_concat" and "bi_sum", and otherwise 1."""
        return 2 if self.direction.startswith("bi_") else 1

    @property
    def state_size(self) -> int:
        """S, the width of h: the hidden size, or the projection's."""
        return self.state_sizes[0]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each state, h first."""
        program, hidden = self._programs[0], self.hidden_size
        if program.interface:
            return program.interface.state_sizes
        return (program.projection_size or hidden,) + (hidden,) * (program.n_states - 1)

    @property
    def _y_size(self) -> int:
        """Of one direction."""
        interface = self._programs[0].interface
        return interface.output_sizes[0] if interface else self.state_size

    @property
    def output_size(self) -> int:
        """The width of y: S or that of the cell's `output`, and twice that for "bi_concat"."""
        return self._y_size * (2 if self.direction == "bi_concat" else 1)

    def layer_input_size(self, layer: int) -> int:
        """The width of the input of one direction of this layer."""
        if layer == 0:
            return self.input_size
        return self.output_size if self.merge == "each_layer" else self._y_size

    def weight_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each plain weight of one direction of this layer. Of these,
        it has those that the cell and the options need: `layer` (the layer's input width, G, H),
        `iter` (S / heads, the recurrent gates, H), `bias` (G or more, H), the cell's vectors
        (count, H), `projection` (H, S), and those of the cell's dense layers."""
        program, hidden = self._programs[0], self.hidden_size
        if program.interface:
            return dict(program.interface.weights)
        shapes: dict[str, tuple[int, ...]] = {}
        if layer > 0 or not self.skip_input:
            shapes["layer"] = (self.layer_input_size(layer), program.n_gates, hidden)
        if gates := len(program.recurrent_gates):
            shapes["iter"] = (self.state_size // program.heads, gates, hidden)
        if self.bias:
            shapes["bias"] = (program.n_bias, hidden)
        shapes.update({name: (count, hidden) for name, count in program.vectors})
        if program.projection_size:
            shapes["projection"] = (hidden, program.projection_size)
        return shapes

    def __getstate__(self) -> tuple[dict[str, Any], list[float] | None]:
        # The traced graph is rebuilt, not stored.
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init}, cell_digest(self)

    def __setstate__(self, state: tuple[dict[str, Any], list[float] | None]) -> None:
        RnnDesc.__init__(self, **state[0])
        check_cell_digest(self, state[1])


def cell_digest(desc: RnnDesc) -> list[float] | None:
    """Of a user's cell as it was traced, in each direction and mode. None for a built-in one."""
    if is_built_in(desc.cell):
        return None
    return digest.digest_of(desc._programs + desc._training_programs)


def check_cell_digest(desc: RnnDesc, stored: list[float] | None) -> None:
    if not (stored is None or digest.has_digest(desc._programs + desc._training_programs, stored)):
        raise ValueError(
            f"cell: expected the equations and attributes that it was stored with, but those of "
            f"{desc.cell!r} have changed since"
        )


def _structure(program: Program) -> tuple[object, ...]:
    products = tuple((stage.operand, stage.target) for stage in program.stages)
    return program.parts, products, wiring_of(program), _signature(program)


def _signature(program: Program) -> tuple[object, ...]:
    """What decides the weights and the arguments of a call."""
    if program.interface:
        return program.interface[:4], program.side_inputs
    matrices = tuple(program.recurrent_gates), program.heads, program.projection_size
    return (
        matrices,
        program.n_bias,
        program.vectors,
        program.side_inputs,
        program.find_part("x") is None,
    )


def wiring_of(program: Program) -> tuple[object, ...]:
    """What a general program computes beyond its listing. Empty for any other."""
    parts = tuple((part.width, part.of_x, part.rows) for part in program.parts)
    stages = tuple((stage.width, stage.origins) for stage in program.stages)
    phases = ((p.program.listing, *p[1:], p.sizes or _wired(p.program)) for p in program.phases)
    return (program.interface, parts, stages, *phases) if program.interface else ()


def _wired(program: Program) -> tuple[object, ...]:
    return program.scalars, *wiring_of(program)


def phase_desc(desc: RnnDesc, phase: Phase) -> RnnDesc:
    """A flat phase, as a network of one layer."""
    programs = dict.fromkeys([(False, False), (False, True)], phase.program)
    width = phase.program.interface.input_size
    return replace(desc, cell=Traced(desc.cell, programs), input_size=width, num_layers=1)


def programs_of(desc: RnnDesc, training: bool = False) -> tuple[Program, ...]:
    """The traced cell of each direction. They differ in their elementwise work alone."""
    return desc._training_programs if training else desc._programs


def interface_of(desc: RnnDesc, program: Program | None = None) -> Interface:
    """A general program's own, and for any other the one that follows from the sizes."""
    if (program := program or desc._programs[0]).interface:
        return program.interface
    x, sizes = program.find_part("x"), desc.state_sizes
    inputs = [Link(1 + index, 0, 1, part) for index, part in enumerate(program.side_parts)]
    return Interface(
        weights=tuple(desc.weight_shapes(0).items()),
        state_sizes=sizes,
        side_input_sizes=(0,) * len(inputs),
        output_sizes=sizes[:1],
        states=tuple(Link(index, 0, width, index) for index, width in enumerate(sizes)),
        inputs=tuple(inputs if x is None else [Link(0, 0, sizes[0], x), *inputs]),
        outputs=(),
        input_size=desc.input_size,
    )


def units_of(desc: RnnDesc, part: Part) -> int:
    return part.width or (desc.state_size if part.is_as_wide_as_h else desc.hidden_size)


def with_capacity(desc: RnnDesc, steps: int, batch: int) -> RnnDesc:
    """`desc` for other sizes of input, without tracing its cell again."""
    resized = object.__new__(RnnDesc)
    options.settle(resized, **vars(desc) | {"steps": steps, "batch": batch})
    return resized


def input_dtype(desc: RnnDesc, layer: int) -> str:
    """The type of the matrix that multiplies this layer's input."""
    return (layer == 0 and desc.input_weights_dtype) or desc.layer_dtype(layer)


def has_integer_weights(desc: RnnDesc) -> bool:
    return not set(INTEGER_DTYPES).isdisjoint(desc.weights_dtype or ())
