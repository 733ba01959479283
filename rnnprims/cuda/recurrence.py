"""The launches of one layer's recurrence, by the kernels that the conf has chosen."""

from typing import Any

from rnnprims.conf.layout import ceil_div
from rnnprims.cuda.conf import KernelChoice
from rnnprims.cuda.grid import Grid
from rnnprims.cuda.kernels.by_rows import postgemm_kernel
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.kernels.step import step_kernel
from rnnprims.cuda.kernels.step_gemm import step_gemm_kernel
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.cuda.tiling import row_threads


def record_recurrence(grid: Grid, layer: int, params: LayerParams, steps: range) -> None:
    conf, recording, kernels = grid.conf, grid.recording, grid.conf.kernels_of(layer)
    if (tiling := kernels.persistent) is None:
        _record_steps(recording, kernels, conf.n_dir, params, steps)
        return

    def fall_back(fault: str) -> Recording:
        kernels.warn_of_fallback(fault, conf.target)
        _record_steps(other := Recording(recording.device), kernels, conf.n_dir, params, steps)
        return other

    blocks = tiling.groups(conf.target, conf.n_dir, params.batch.size), tiling.blocks, conf.n_dir
    recording.launch(
        persistent_kernel(kernels.cell, tiling), blocks, steps.start, steps.stop,
        grid.address("counters"), params, fallback=fall_back if conf.falls_back else None,
    )  # fmt: skip


def _record_steps(
    recording: Recording, kernels: KernelChoice, directions: int, params: LayerParams, steps: range
) -> None:
    cell, step, batch = kernels.cell, kernels.step, params.batch.size
    launches: list[tuple[Any, ...]] = []

    def by_rows(indices: range, count: int) -> tuple[Any, ...]:
        width = max(max(params.widths[index :: len(cell.phases)]) for index in indices)
        threads, first = row_threads(width), cell.phases[indices[0]]
        grid = (
            batch,
            1 if first.has_reduction or indices[1:] else ceil_div(width, threads),
            directions,
        )
        return postgemm_kernel(cell, indices, threads), grid, count, params

    if cell.is_scan:
        recording.loop(steps[:1], [by_rows(range(len(cell.phases)), len(steps))])
        return
    for index, (phase, units) in enumerate(zip(cell.phases, params.units, strict=True)):
        if phase.slots and (tile := kernels.step_tile):
            block_units = tile.columns // phase.slots
            tiles = ceil_div(batch, tile.rows), ceil_div(units, block_units), directions
            launches.append((step_gemm_kernel(cell, index, tile, kernels.products), tiles, params))
        elif phase.slots:
            tiles = ceil_div(batch, step.rows), ceil_div(units, step.units), directions
            launches.append((step_kernel(cell, index, step), tiles, params))
        if phase.by_rows and any(cell.assignments(program, phase) for program in cell.programs):
            launches.append(by_rows(range(index, index + 1), 1))
    recording.loop(steps[:: -1 if cell.backward else 1], launches)
    if cell.backward and cell.phases[0].slots:  # a last product gives the initial h's gradient
        recording.loop(range(-1, 0), launches[:1])
