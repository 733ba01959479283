"""A conf as the records that the CPU's executors read. `planner` fills them in.

Offsets and strides are in bytes. A *panel* and a *block* are as `layout` defines them.
"""

from rnnprims.runtime.records import NULL, Constants, Function, Record, Table

FROM_H, FROM_INPUT, FROM_ONES = -1, -2, -3  # operands that do not lie in the gate row
IN_VECTOR_SUMS = -1  # a part that does not lie in the row of gate gradients


class MicroKernel(Record):
    function: Function
    nr: int  # in panels


class Window(Record):
    """The range of K of one panel of block-diagonal weights."""

    first_panel: int  # those that have this same range
    last_panel: int
    a_offset: int  # in a row of A as the kernels take it
    k: int


class Gemm(Record):
    """C = C_in + A B, where B is packed."""

    b: int  # offset in the packed weights
    k: int
    panels: int
    panel_bytes: int
    kernels: Table[MicroKernel]  # for 1 to `mr` rows
    mr: int
    mc: int  # rows
    nc: int  # panels
    kc: int
    kc_a_bytes: int  # from one block of K to the next, in a row of A
    kc_b_bytes: int  # the same in a panel
    a_step: int = 0  # these two are as in `MicroTile`
    a_ahead: int = 0
    convert: Function = NULL  # makes a row of A from float32. Null if it serves as it is
    windows: Table[Window] = NULL  # by panel. Null if B is dense


class InputPart(Record):
    """A part of the gate row that the layer GEMM fills."""

    panel: int  # its first
    slots: int
    blocks: int


class StagePlan(Record):
    """gate row[target] += operand @ weights, and then the postgemm."""

    gemm: Gemm  # in a backward plan, with the transposed weights. It may have no panels
    postgemm: Function
    has_means: int  # so the postgemm takes whole rows
    operand: int  # offset in the gate row, or FROM_H
    target: int
    adds_to_layer_gemm: int  # otherwise the target starts from the bias
    slots: int
    units: int
    blocks: int
    inputs: InputPart  # its gates in the layer GEMM; zeros if it has none there
    fused_blocks: int  # blocks at a time, in a step that does its own layer GEMM


class Destination(Record):
    """One gate of a weight's gradient."""

    array: int = -1  # among the call's weight gradients, or -1 for none
    gate: int = 0
    k_axis: int = -1
    gate_axis: int = -1
    unit_axis: int = -1


class WeightGemm(Record):
    """A weight gradient: (a part of the gate gradients).T @ source."""

    source: int  # offset in the gate row, FROM_H, FROM_INPUT or FROM_ONES
    width: int  # of the source, or of one head of it
    heads: int
    part: int  # offset in the row of gate gradients, or IN_VECTOR_SUMS
    slots: int
    units: int
    destinations: Table[Destination]  # by slot


class CellPlan(Record):
    """One layer and direction."""

    layer_gemm: Gemm  # in a backward plan, the transpose. K is 0 if the input is skipped
    inputs: Table[InputPart]
    n_inputs: int
    stages: Table[StagePlan]
    bias: int  # offsets in the packed weights
    vectors: int
    scalars: Constants
    reverse: int
    input_size: int
    input_column: int  # in elements
    output_column: int
    adds_output: int
    gates: int  # offsets in the workspace, which in inference is the scratchpad
    h: int
    c: int
    gathered: int  # offsets in the scratchpad
    converted: int
    reset_h: int
    temporaries: int
    # Backward only.
    diff_states: int
    row_index: int
    diff_gates: int  # offset in a layer's gate gradients
    vector_sums: int  # offsets in `diff_vectors`
    vector_run: int
    weight_gemms: Table[WeightGemm]
    n_weight_gemms: int
    reads_h: int  # see `Program`


class Ring(Record):
    """States by step: those that enter step s are in slot `s & mask`."""

    mask: int
    slot_stride: int
    row_stride: int


class LayerBuffers(Record):
    """Sequences between layers: the output of layer l is in buffer `l % count`."""

    offset: int
    count: int
    stride: int
    step_stride: int
    row_stride: int


class CallerTypes(Record):
    """Kernels from and to the caller's types, for static int8 and for bfloat16 data. Each is null
    where there is nothing to convert."""

    scheme: Constants = NULL  # static int8's data scale and shift
    read_x: Function = NULL  # widens bfloat16. A GEMM that converts its operand reads x itself
    read_h: Function = NULL
    write_h: Function = NULL
    write_y: Function = NULL
    add_y: Function = NULL


class Plan(Record):
    cells: Table[CellPlan]  # by layer, then by direction
    n_layers: int
    n_directions: int
    n_stages: int
    n_states: int
    itemsize: int
    state_size: int
    hidden_size: int
    hidden_bytes: int  # padded to whole lines
    layer_width: int
    batch_first: int
    training: int

    chunk_steps: int
    merge_gemm_layer: int
    may_fuse_layer_gemm: int  # a step may run it, since every gate belongs to some stage's GEMM
    stack_layers: int
    l1_budget: int  # bytes of one operand that may wait in L1
    weights_start: int  # the first packed byte that the weights' buffer holds
    part_offsets: Constants
    attention: int  # offsets in the gate row, or -1
    x: int
    keys: int
    gates_stride: int
    gathered_stride: int
    temporaries_stride: int
    sorted_rows: int  # offset in the scratchpad
    h: Ring
    c: Ring
    layers: LayerBuffers

    dropout_threshold: int  # 0 for no dropout
    dropout_scale: Constants
    caller: CallerTypes
    zeros: Constants  # a row of them, as wide as any other, for backward and for `caller`
    store_row: Function
    add_row: Function
    dropout_row: Function

    # Backward only.
    diff_gates: int  # offset in the scratchpad
    diff_gates_alias: int  # offset in the workspace, or -1: see `has_backward_aliases`
    diff_gates_stride: int
    diff_gates_layer_stride: int  # when the gate gradients of all layers are kept
    diff_vectors: int  # offset in the scratchpad
    diff_vectors_stride: int
    diff_states: Ring
    diff_layers: LayerBuffers
    tiles: int  # offset in the scratchpad
    tiles_stride: int  # between threads
    pair_lines: Function  # rounds the panels of a tile for bfloat16 products, or is null
    round_gates: Function  # the same for its A, which AMX takes transposed
    tile_a_stride: int  # from one unit to the next in that A
    tile_gemm: Gemm  # of a weight gradient, whose A is transposed. Each tile sets its sizes
