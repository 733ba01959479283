"""A conf as the records that the CPU's executors read. `planner` fills them in.

A plan serves every T and N, and is plain data: it holds no address, and names kernels by number.
Offsets and strides are in bytes. A *panel* and a *block* are as `layout` defines them.
"""

from rnnprims.conf.extents import Limits
from rnnprims.conf.layout import Placement
from rnnprims.conf.parameters import Source
from rnnprims.runtime import records
from rnnprims.runtime.records import NULL, Constants, KernelNumber, Pointer, Relocatable, Table

MAX_REGIONS = 16
FROM_H, FROM_INPUT, FROM_ONES = -1, -2, -3  # operands that do not lie in the gate row
FROM_VALUES, FROM_WEIGHTS = -1, -2  # a phase's arrays that are not the call's


class RegionSize(Relocatable):
    """`coefficient` bytes for each row of an extent."""

    in_workspace: int
    extent: int  # its index in `Extents`
    coefficient: int


class Slice(Relocatable):
    """Of a region. It starts `coefficient` bytes in for each row of the region's extent."""

    region: int
    extent: int
    coefficient: int
    stride: int  # of its rows
    count: int  # of such slices in the region


class MicroKernel(Relocatable):
    function: KernelNumber
    nr: int  # in panels


class Window(Relocatable):
    """The range of K of one panel of block-diagonal weights."""

    first_panel: int  # those that have this same range
    last_panel: int
    a_offset: int  # in a row of A as the kernels take it
    k: int


class Gemm(Relocatable):
    """C = C_in + A B, where B is packed."""

    b: int  # offset in the packed weights
    k: int
    panels: int
    panel_bytes: int
    kernels: Table[MicroKernel]  # for 1 to `mr` rows
    mr: int = records.length("kernels")
    half_kernels: Table[MicroKernel]  # the same for the first half of a panel
    half_mr: int = records.length("half_kernels")  # 0 if there are none
    mc: int  # rows
    nc: int  # panels
    kc: int
    kc_a_bytes: int  # from one block of K to the next, in a row of A
    kc_b_bytes: int  # the same in a panel
    a_step: int = 0  # these two are as in `MicroTile`
    a_ahead: int = 0
    convert: KernelNumber = NULL  # makes a row of A from float32. 0 if it serves as it is
    windows: Table[Window]  # by panel, unless B is dense
    n_windows: int = records.length("windows")


class InputPart(Relocatable):
    """A part of the gate row that the layer GEMM fills."""

    panel: int  # its first
    slots: int
    blocks: int


class StagePlan(Relocatable):
    """gate row[target] += operand @ weights, and then the postgemm."""

    gemm: Gemm  # in a backward plan, with the transposed weights. It may have no panels
    postgemm: KernelNumber  # 0 if it has nothing to do
    has_reduction: int  # so the postgemm takes whole rows
    operand: int  # offset in the gate row, or FROM_H
    target: int
    adds: int  # to what its result holds. Otherwise that starts from the bias, or backward from 0
    gives_y: int  # y is h, which this stage computes
    slots: int
    units: int
    blocks: int
    inputs: InputPart  # its gates in the layer GEMM; zeros if it has none there
    fused_blocks: int  # blocks at a time, in a step that does its own layer GEMM


class WeightGemm(Relocatable):
    """A weight gradient: (a part of the gate gradients).T @ source."""

    source: int  # offset in the gate row, FROM_H, FROM_INPUT or FROM_ONES
    width: int  # of the source, or of one head of it
    heads: int
    part: int  # offset in the row of gate gradients, or in a row of the vectors' sums
    in_vector_sums: int
    slots: int
    units: int
    destinations: Table[Source]  # by slot
    turn: int  # those of one turn write to no weight twice, and so can run at once


class Columns(Relocatable):
    """A `Link`."""

    array: int
    column: int  # in elements, since a caller's h may have another type
    width: int  # likewise
    offset: int  # in the gate row, or in a row of the states after h
    stride: int = 0  # of a side input or output: the bytes of one row at one step
    terms: int  # the units of its part, whose gradients add up if its width is 1


class CellPlan(Relocatable):
    """One layer and direction."""

    layer_gemm: Gemm  # in a backward plan, the transpose. K is 0 if the input is skipped
    inputs: Table[InputPart]
    n_inputs: int = records.length("inputs")
    stages: Table[StagePlan]
    recurrence: KernelNumber  # of a small cell, in place of the stages' kernels; or 0
    rows_to_fuse: int  # from so many on, that multiplies x too
    bias: int  # offsets in the packed weights
    vectors: int
    scalars: Constants
    direction: int
    reverse: int
    input_size: int
    input_column: int  # in elements
    output_column: int
    adds_output: int
    gates: Slice
    h: Slice
    c: Slice
    gathered: Slice
    converted: Slice
    reset_h: Slice
    temporaries: Slice
    # Backward only.
    diff_states: Slice
    row_index: Slice
    vector_sums: int  # for each row of the batch, the bytes before these two in `diff_vectors`
    vector_run: int
    weight_gemms: Table[WeightGemm]
    n_weight_gemms: int = records.length("weight_gemms")
    n_turns: int
    zeroed: Constants  # the parameters whose gradients start from zeros
    n_zeroed: int = records.length("zeroed")


class CallerTypes(Relocatable):
    """Kernels from and to the caller's types, for static int8 and for bfloat16 data. Each is 0
    where there is nothing to convert."""

    scheme: Constants = NULL  # static int8's data scale and shift
    read_x: KernelNumber = NULL  # widens bfloat16. A GEMM that converts its operand reads x itself
    read_h: KernelNumber = NULL
    write_h: KernelNumber = NULL
    write_y: KernelNumber = NULL
    add_y: KernelNumber = NULL


class Piece(Placement):
    source: Source
    rounds: int  # to bfloat16, from a float32 tile, which `k_step` and `unit_step` describe
    in_place: int  # what its panels point to, or 0 if they hold the weights


TO_COLUMNS, TO_ROWS = 1, 2


class Packer(Relocatable):
    """From a call's parameters to the packed bytes from `start` on."""

    function: KernelNumber  # 0 if the weights come packed
    start: int
    size: int
    pieces: Table[Piece]
    n_pieces: int = records.length("pieces")
    biases: Constants  # where each cell's starts. It is zeroed first, since a slot may have none
    n_biases: int = records.length("biases")
    bias_bytes: int
    copy_tile: KernelNumber
    transpose_tile: KernelNumber


class Costs(Relocatable):
    """What the choice of a split needs to know of a layer and of the machine."""

    recurrent_bytes: int  # that a step's GEMMs read
    input_bytes: int  # the same for the layer GEMMs of all cells together
    gradient_bytes: int  # of a layer's larger matrices. 0 in a forward plan
    blocks: int  # of units, which a team can share
    lines: int  # of the gate row's input parts
    barriers: int  # in a team's step
    side_by_side: int  # directions that may run at once
    widens: int  # the weights are narrow, and their products no faster than float32's
    amx_rows: int  # from so many on, AMX multiplies; or 0
    vector_bytes: int
    l1_bytes: int
    l2_bytes: int
    cores: int


class PhaseArray(Relocatable):
    """Values lie one after another, each (T, N, width). So do x and y between layers."""

    source: int  # the position of the call's role, FROM_VALUES or FROM_WEIGHTS
    source_index: int
    offset: int  # in a layer's weights; or for each row, among the values or the states' copies
    width: int  # 0 for N, which is the last axis of the flags
    role: int  # this and the next: as what a flat phase takes it
    index: int
    rank: int  # this and the next are for a shaped phase
    is_shared: int  # several tiles read this state, so the new one cannot replace it


class PhasePlan(Relocatable):
    arrays: Table[PhaseArray]
    n_arrays: int = records.length("arrays")
    plan: Pointer["Plan"]  # of a flat phase
    weights: int  # where its own start in a layer's
    kernel: KernelNumber  # of a shaped phase, which has all the rest
    flagged: Pointer["PhasePlan"]  # for a ragged call
    heads: int
    inner: int
    units: int
    blocks: int
    state_bytes: int  # of one row
    thread_bytes: int


class ChainPlan(Relocatable):
    """Of a cell with an inner axis. Its plan's one cell has only a direction and the scalars."""

    phases: Table[PhasePlan]
    n_phases: int = records.length("phases")
    most_arrays: int
    value_bytes: int  # for each row and step
    layer_bytes: int  # of the packed weights
    n_scalars: int
    flags: Constants  # the numbers 0 to 3
    run_tiles: KernelNumber


class Plan(Relocatable):
    grid: KernelNumber  # forward or backward. 0 in a plan that only packs
    share: KernelNumber  # runs a job on several threads
    reserve: KernelNumber  # one that is never called, so that its library is compiled now
    packer: Packer
    costs: Costs
    short_mr: int  # if not 0, a call that `reads_in_place` with this MR follows the next plan
    short: Pointer["Plan"]
    chain: ChainPlan

    limits: Limits
    regions: Table[RegionSize]
    n_regions: int = records.length("regions")

    cells: Table[CellPlan]  # by layer, then by direction
    n_layers: int
    n_directions: int
    n_stages: int
    n_states: int
    itemsize: int
    state_size: int
    layer_width: int
    batch_first: int
    training: int
    is_forward: int

    may_fuse_layer_gemm: int  # a step may run it, since every gate belongs to some stage's GEMM
    stack_layers: int
    l1_budget: int  # bytes of one operand that may wait in L1
    offsets: Constants  # see `Frame`
    states: Table[Columns]  # h first
    n_state_columns: int = records.length("states")
    inputs: Table[Columns]  # of x and the side inputs, for the gate row
    n_inputs: int = records.length("inputs")
    outputs: Table[Columns]
    n_outputs: int = records.length("outputs")
    n_side_inputs: int
    n_side_outputs: int
    y_is_h: int
    keys: int  # offset in the gate row, or -1
    sorted_rows: Slice
    layers: Slice  # sequences between layers: the output of layer l is number `l % count`

    dropout_threshold: int  # 0 for no dropout
    dropout_scale: Constants
    caller: CallerTypes
    zeros: Constants  # a row of them, as wide as any other, for backward and for `caller`
    store_row: KernelNumber
    add_row: KernelNumber
    sum_rows: KernelNumber
    dropout_row: KernelNumber
    pair_lines: KernelNumber  # rounds panels for bfloat16 products, or is 0

    # Backward only.
    diff_gates: Slice
    diff_vectors: Slice
    diff_layers: Slice
    tiles: Slice
    round_gates: KernelNumber  # as `pair_lines`, for the A of a tile, which AMX takes transposed
    tile_a_stride: int  # from one unit to the next in that A
    tile_gemm: Gemm  # of a weight gradient, whose A is transposed. Each tile sets its sizes
