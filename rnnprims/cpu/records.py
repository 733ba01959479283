"""What the executors read: a `Plan` for each primitive, and a `Job` for each call.

Every field is an address, a count, or a size, offset or stride in bytes.
"""

from rnnprims.cpu.codegen.intrinsics import Record
from rnnprims.cpu.threading.pool import Pool

__all__: list[str] = []


class Kernels(Record):
    """One family of GEMM micro-kernels."""

    by_rows: int  # table: the kernel for 1, 2, ... rows
    tile_panels: int  # table: how many panels wide its tile is
    max_rows: int


class Matrix(Record):
    """A packed right operand, and how to walk it."""

    offset: int  # in the packed weights
    depth: int
    panels: int
    panel_bytes: int
    sweep: int  # panels that fit in L1 beside the rows that they multiply
    row_block: int  # rows that meet a panel before the next is fetched, and stay in L2
    kernels: Kernels


class Stage(Record):
    matrix: Matrix  # in a backward plan, the transpose
    operand: int  # offset in the gate row, or -1 for h
    target: int  # offset in the gate row
    slots: int
    units: int
    blocks: int
    input_panel: int  # where its gates start in the input weights, or -1 if it has none
    lone_blocks: int  # how many to do at once in a step that does its own input GEMM
    adds_to_input: int  # the target holds input sums; otherwise it starts from the bias row
    elementwise: int  # the kernel


class Product(Record):
    """A weight gradient: (a part of the gradient rows)^T @ source."""

    source: int  # an offset in the gate row, or one of the three below
    width: int  # of the source
    part: int  # offset in the gradient row
    slots: int
    units: int
    targets: int  # table: for each slot, the index of a gradient array and the gate in it


FROM_H, FROM_INPUT, FROM_ONES = -1, -2, -3


class Cell(Record):
    """One layer and direction."""

    layer: Matrix  # of depth 0 when the input is skipped
    layer_transposed: Matrix
    stages: int  # array of Stage
    bias: int  # offsets in the packed weights
    vectors: int
    scalars: int
    reverse: int
    round_input: int  # int8 only: kernels that make a row of codes from the layer's input,
    round_operand: int  # and from a stage's operand
    input_size: int
    input_column: int
    output_column: int  # in elements
    adds_output: int
    gates: int  # offsets in the workspace, which in inference is the scratchpad
    h: int
    c: int
    gathered: int  # offsets in the scratchpad
    codes: int
    diff_gates: int
    diff_states: int
    row_index: int
    products: int  # array of Product
    n_products: int
    reads_h: int  # see `Program`


class Ring(Record):
    """States by step: those that enter step s are in slot `s & mask`."""

    mask: int
    slot_stride: int
    row_stride: int


class Layers(Record):
    """Sequences between layers: the output of layer l is in buffer `l % count`."""

    offset: int
    count: int
    stride: int
    step_stride: int
    row_stride: int


class Plan(Record):
    pool: Pool
    cells: int  # array of Cell, by layer and then direction
    n_layers: int
    n_directions: int
    n_stages: int
    n_states: int
    itemsize: int
    state_size: int
    hidden_size: int
    hidden_bytes: int  # padded to whole lines
    output_size: int
    batch_first: int
    training: int

    chunk_steps: int
    stack_layers: int
    tile_bytes: int  # of sums that may wait in L1 for their elementwise work
    part_offsets: int  # table
    attention: int  # offset in the gate row, or -1
    gates_stride: int
    gathered_stride: int
    h: Ring
    c: Ring
    layers: Layers
    layer_size: int  # the width of a sequence between layers

    dropout_threshold: int  # 0 for no dropout
    dropout_scale: int  # the address of one number

    zeros: int  # backward and static int8: a row of them, as wide as any

    # Static int8 only: the data scale and shift, and kernels from and to the caller's types.
    scheme: int
    read_h: int
    write_h: int
    write_y: int
    add_y: int
    x_itemsize: int
    y_itemsize: int
    h_itemsize: int

    store_row: int  # kernels
    add_row: int
    dropout_row: int
    lanes_task: int  # the forward or the backward recurrence

    # Backward only.
    diff_gates_stride: int
    diff_gates: int  # offset in the scratchpad
    diff_gates_layer_stride: int  # when the gradient rows of all layers are kept
    diff: Ring
    diff_layers: Layers
    tiles: int  # offset in the scratchpad
    tiles_stride: int
    panel_kernels: Kernels
    input_task: int
    weights_task: int


class Split(Record):
    """The size of a call, and how threads share it: `directions * groups` teams at once."""

    steps: int
    batch: int
    packed: int
    directions: int
    groups: int
    team_size: int
    relay_steps: int = 0  # if set, a team is a relay on chunks of this many steps
    threads: int
    worth_waking: int
    borrow: int  # take the threads from OpenMP
    turn: int = 0  # steps so far, so that a call can walk the weights against the last one
    rivals: int = 0  # further splits of the same call, which follow this one: see `trials`
    cycles: int = 0  # as predicted
    calls: int = 0
    nanoseconds: int = 0


class Sequence(Record):
    """Rows by (time, row of the batch)."""

    address: int
    step_stride: int
    row_stride: int
    first_rows: int  # packed input: a table of each step's first row, in place of step_stride


class Job(Record):
    plan: int
    weights: int
    scratch: int
    workspace: int
    steps: int
    batch: int
    order: int  # table: the rows of the batch, longest first; 0 if all are `steps` long
    lengths: int  # table: their lengths, in that order
    first_rows: int
    attention: int  # (steps, batch)
    seed: int
    h_in: int  # (layers * directions, batch, width), or 0 for zeros
    c_in: int  # the other states: (states - 1, layers * directions, batch, hidden)
    h_out: int
    c_out: int
    groups: int  # that the rows of the batch are dealt into
    team_size: int
    relay_steps: int
    turn: int

    # What the threads are to do now.
    first_layer: int
    last_layer: int  # exclusive
    first_direction: int
    n_directions: int
    source: Sequence
    target: Sequence

    # Backward only. Its h_in, c_in, source and so on hold gradients, which flow the other way.
    diff_gates: int
    gradients: int  # array of Gradient
    accumulate: int
    threads: int
    rows: int  # the sum of the lengths


class Gradient(Record):
    """A plain gradient array, seen as (input, gate, unit)."""

    address: int
    input_stride: int
    gate_stride: int
    unit_stride: int
