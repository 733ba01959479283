"""The launches of one layer's recurrence, by the kernels that the conf has chosen."""

from rnnprims.conf.layout import ceil_div
from rnnprims.cuda.conf import CudaConf, KernelChoice
from rnnprims.cuda.kernels.by_rows import postgemm_kernel, scan_kernel
from rnnprims.cuda.kernels.params import LayerParams
from rnnprims.cuda.kernels.persistent import persistent_kernel
from rnnprims.cuda.kernels.step import step_kernel
from rnnprims.cuda.kernels.step_gemm import step_gemm_kernel
from rnnprims.cuda.runtime.recording import Recording
from rnnprims.cuda.tiling import row_threads


def record_recurrence(
    recording: Recording, conf: CudaConf, kernels: KernelChoice, params: LayerParams, steps: range,
    counters: int,
) -> None:  # fmt: skip
    if (tiling := kernels.persistent) is None:
        _record_steps(recording, kernels, conf.n_dir, params, steps)
        return

    def fall_back(fault: str) -> Recording:
        kernels.warn_of_fallback(fault, conf.target)
        _record_steps(other := Recording(recording.device), kernels, conf.n_dir, params, steps)
        return other

    grid = tiling.groups(conf.target, conf.n_dir, params.batch.size), tiling.blocks, conf.n_dir
    recording.launch(
        persistent_kernel(kernels.cell, tiling), grid, steps.start, steps.stop, counters, params,
        fallback=fall_back if conf.falls_back else None,
    )  # fmt: skip


def _record_steps(
    recording: Recording, kernels: KernelChoice, directions: int, params: LayerParams, steps: range
) -> None:
    cell, step, batch, launches = kernels.cell, kernels.step, params.batch.size, []
    if cell.is_scan:
        threads, (first, *others) = row_threads(width := max(params.widths)), cell.phases
        grid = batch, 1 if first.has_means or others else ceil_div(width, threads), directions
        recording.launch(scan_kernel(cell, threads), grid, steps.start, steps.stop, params)
        return
    for index, (phase, units) in enumerate(zip(cell.phases, params.units, strict=True)):
        if phase.slots and (tile := kernels.step_tile):
            tiles = (
                ceil_div(batch, tile.rows),
                ceil_div(units, tile.columns // phase.slots),
                directions,
            )
            launches.append((step_gemm_kernel(cell, index, tile, kernels.products), tiles))
        elif phase.slots:
            tiles = ceil_div(batch, step.rows), ceil_div(units, step.units), directions
            launches.append((step_kernel(cell, index, step), tiles))
        if phase.by_rows and any(cell.assignments(program, phase) for program in cell.programs):
            threads = row_threads(width := max(params.widths[index :: len(cell.phases)]))
            by_rows = batch, 1 if phase.has_means else ceil_div(width, threads), directions
            launches.append((postgemm_kernel(cell, index, threads), by_rows))
    recording.loop(steps[:: -1 if cell.backward else 1], launches, params)
    if cell.backward and cell.phases[0].slots:  # a last product gives the initial h's gradient
        recording.loop(range(-1, 0), launches[:1], params)
