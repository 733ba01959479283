"""The CPU engine: links a conf's plan, and binds it to calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rnnprims.conf.blocking import rows_on_amx
from rnnprims.conf.checks import Checks, allocator
from rnnprims.conf.desc import RnnDesc
from rnnprims.conf.init import for_one_pass, init_conf
from rnnprims.conf.layout import WeightsLayout
from rnnprims.conf.planner import plan_of
from rnnprims.conf.rnn import RnnConf, can_use_amx
from rnnprims.conf.signature import Arguments, results_of, signature_of
from rnnprims.conf.target import host_target
from rnnprims.conf.usage import RESULT
from rnnprims.cpu import backward, entry, grid, jit, kernels, pack
from rnnprims.cpu.arguments import expected_table
from rnnprims.cpu.cpython import INTERPRETER
from rnnprims.cpu.python_entry import execute_from_python
from rnnprims.cpu.threading import pool, schedule
from rnnprims.engine import Entry, Request
from rnnprims.runtime import forks, memory
from rnnprims.runtime.backend import NUMPY, Array, ArrayBackend
from rnnprims.runtime.parallelism import Threads, get_num_threads
from rnnprims.runtime.records import Linked, Symbol


@functools.cache
def executors() -> dict[object, int]:
    """The C addresses of what every program needs. Backward is compiled apart, if it is used."""
    functions = entry.execute, execute_from_python, pack.pack, pack.pack_from_python, grid.forward
    return dict(zip(functions, jit.load(*functions), strict=True))


class CpuEngine:
    def __init__(self, conf: RnnConf) -> None:
        self.conf = conf
        self._grid = executors()[grid.forward] if conf.is_fwd else jit.load(backward.backward)[0]
        self._plan: Any = Linked(plan_of(conf), partial(kernels.resolve, conf.target))
        if conf.target.has_amx and "int8" in (conf.desc.weights_dtype or ()):
            # A short K does not use it, but no new size may compile anything.
            kernels.resolve(conf.target, Symbol("amx", "gemm_1", "int8"))
        self._tuner: Any = functools.lru_cache(256)(lambda *key: Linked(schedule.tuner(conf, *key)))

    def binding(self, request: Request) -> Linked:
        """The first argument of `entry.execute`. A host runtime can call that without Python."""
        conf, call, threads = self.conf, request.call, request.threads
        if threads.borrowed:
            pool.find_openmp()
        tuner = self._tuner(call.steps, call.batch, threads.limit)
        signature = signature_of(conf, call)
        expected = expected_table(signature)
        binding = entry.Binding(
            plan=self._plan, grid=self._grid, is_forward=conf.is_fwd,
            expected=expected, n_expected=len(expected), n_results=len(results_of(signature)),
            steps=call.steps, batch=call.batch, packed=call.packed,
            has_timetable=call.has_timetable, accumulates=request.accumulates,
            pool=pool.POOL, tuner=tuner, borrows=threads.borrowed,
        )  # fmt: skip
        return Linked(binding)

    def bind(self, request: Request) -> Entry:
        binding, signature = self.binding(request), signature_of(self.conf, request.call)
        allocators = tuple(
            allocator(field, spec, NUMPY) if spec.usage & RESULT else None
            for field, specs in signature.items()
            for spec in specs
        )
        take_scratch, give_back = scratch_functions(self.conf.scratchpad_bytes)

        def builtin(checks_overlap: bool, refused: Callable[..., object]) -> Entry:
            addresses = INTERPRETER.address, binding.address, checks_overlap
            closure = *addresses, take_scratch, give_back, refused, allocators, binding
            return jit.builtin(executors()[execute_from_python], closure)

        def explain(*values: Any) -> tuple[Any, ...]:
            """Says what is wrong, or else mends what the kernels do not take as it is."""
            run, given = builtin(False, refuse_workspace), Arguments(*values)
            return Checks(signature, request.call, request.converts).run(run, given, NUMPY)

        return builtin(True, explain)

    @staticmethod
    def for_one_pass(conf: RnnConf) -> RnnConf:
        return for_one_pass(conf)

    @staticmethod
    def require(name: str, nbytes: int) -> None:
        memory.require(name, nbytes)

    @staticmethod
    def backend_of(x: object) -> ArrayBackend:
        return NUMPY

    @staticmethod
    def configure(desc: RnnDesc, prop_kind: str) -> RnnConf:
        return init_conf(desc, host_target(can_use_amx(desc)), prop_kind)

    @staticmethod
    def describe(conf: RnnConf) -> list[str]:
        target, block = conf.target, conf.weights_layout.block
        tiles = " ".join(f"{mr}x{nr * block}" for mr, nr in enumerate(target.tiles, start=1))
        limit = get_num_threads()
        split = schedule.choose(conf, conf.n_iter, conf.mb, limit)
        return [
            f"kernel   {target.name}, {8 * target.vector_bytes}-bit vectors, tiles {tiles}",
            *_describe_amx(conf),
            f"threads  {split.threads} of {limit}: {split.directions} direction(s) x "
            f"{split.groups} group(s) of rows x {split.team_size} "
            + ("in a layer pipeline" if split.pipeline_steps else "part(s) of the units"),
        ]

    @staticmethod
    def pack(
        layout: WeightsLayout, weights: Sequence[Mapping[str, Array]], threads: Threads
    ) -> np.ndarray:
        packed = memory.aligned_empty(layout.size - layout.start)  # huge pages gain nothing
        for begin, end in pack.unwritten_spans(layout):
            packed[begin:end] = 0
        pairs, packer = zip(weights, layout.shapes, strict=True), _packer(layout, threads)
        packer(packed, *[cell[name] for cell, shapes in pairs for name, _ in shapes])
        return packed

    @staticmethod
    def upload(packed: np.ndarray) -> np.ndarray:
        return packed


def _describe_amx(conf: RnnConf) -> list[str]:
    """A line, if AMX takes the place of the vector tiles in some GEMM."""
    products = {
        f"{matrix.dtype} from {rows.start} row(s)"
        for cell in conf.weights_layout.cells
        for matrix in (cell.layer, *cell.stages)
        if matrix and (rows := rows_on_amx(conf.target, matrix, conf.has_bf16_products))
    }
    line = f"amx      tiles up to 16x64 and 32x32, for {' and '.join(sorted(products))}"
    return [line] if products else []


def scratch_functions(nbytes: int, keep: bool = True) -> tuple[Callable[..., object], ...]:
    """One that gives a call its scratch, and one that takes it back."""
    # A large one is dropped: `id` does nothing with it, and costs no Python frame.
    give_back = memory.spare_scratch.append if keep and nbytes <= memory.KEPT_SCRATCH_BYTES else id
    return partial(memory.take_scratch, nbytes), give_back


def refuse_workspace(*_: object) -> NoReturn:
    """The one thing that only the entry checks."""
    raise ValueError(
        "result: expected the workspace that its forward call filled, found one that another "
        "call has written"
    )


@functools.lru_cache(64)
@forks.prepares
def linked_packer(layout: WeightsLayout, threads: Threads) -> Linked:
    if threads.borrowed:
        pool.find_openmp()
    target = host_target(wants_amx=layout.rounds)
    return Linked(pack.packer_of(layout, threads), partial(kernels.resolve, target))


def _packer(layout: WeightsLayout, threads: Threads) -> Callable[..., None]:
    packer = linked_packer(layout, threads)
    closure = INTERPRETER.address, packer.address, packer
    return jit.builtin(executors()[pack.pack_from_python], closure)
