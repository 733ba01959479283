"""A call's launches, worked out once for its shape and then replayed.

What changes from call to call, mostly addresses, is recorded as a *variable* plus an offset. So
one NumPy expression fills in the parameters of all launches.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cuda.codegen.jit import CudaKernel
from rnnprims.cuda.runtime.driver import Device, LaunchRefusedError

_OFFSET_BITS = 80
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


def variables(count: int) -> list[int]:
    """Placeholders for `replay`'s values. The only arithmetic allowed on one is adding an
    offset."""
    return [(index + 1) << _OFFSET_BITS for index in range(count)]


def flatten(tree: Any) -> Iterator[int]:
    """The integers in nested tuples, in the order in which a kernel takes them."""
    for branch in tree:
        yield from flatten(branch) if isinstance(branch, tuple) else (branch,)


class _LaunchCommand(NamedTuple):
    kernel: CudaKernel
    function: Any
    grid: tuple[int, ...]
    first: int  # the index of its first argument in the recording's words
    fallback: Callable[[str], "Recording"] | None = None


class _ZeroCommand(NamedTuple):
    first: int  # the word that holds the address
    nbytes: int


class _LoopCommand(NamedTuple):
    steps: range
    launches: list[_LaunchCommand]


class Recording:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._commands: list[_LaunchCommand | _ZeroCommand | _LoopCommand | Recording] = []
        self._words: list[int] = []
        self._spare: list[tuple[Any, ...]] = []  # a replay takes one, so threads share none

    def launch(
        self,
        kernel: CudaKernel,
        grid: tuple[int, ...],
        *arguments: Any,
        fallback: Callable[[str], "Recording"] | None = None,
    ) -> None:
        """Loads the kernel, even if the grid is empty and nothing is launched.

        If the driver refuses the launch, `fallback` is told why. It records the same work, with the
        same variables, and that takes the launch's place from then on.
        """
        launches = self._prepare(kernel, grid, arguments)
        self._commands += [launch._replace(fallback=fallback) for launch in launches]

    def loop(
        self, steps: range, grids: Sequence[tuple[CudaKernel, tuple[int, ...]]], params: Any
    ) -> None:
        """For each step, launches each kernel with (step, params)."""
        launches = [one for pair in grids for one in self._prepare(*pair, (0, params))]
        self._commands.append(_LoopCommand(steps, launches))

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            self._commands.append(_ZeroCommand(len(self._words), nbytes))
            self._words.append(address)

    def _prepare(
        self, kernel: CudaKernel, grid: tuple[int, ...], arguments: Any
    ) -> list[_LaunchCommand]:
        grid, words = (*grid, 1, 1)[:3], list(flatten(arguments))
        assert len(words) == len(list(flatten(kernel.parameters))), kernel.name
        if any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
            raise ValueError(f"desc: expected sizes that CUDA can launch, found a grid of {grid}")
        launch = _LaunchCommand(kernel, self._device.load(kernel), grid, len(self._words))
        self._words += words
        return [launch] if all(grid) else []

    def _new_tables(self) -> tuple[Any, ...]:
        """Each word's variable and offset, room for the words, and the driver's table of pointers
        to them with its address."""
        numbers = [(word + (1 << _OFFSET_BITS - 1)) >> _OFFSET_BITS for word in self._words]
        offsets = [w - (n << _OFFSET_BITS) for w, n in zip(self._words, numbers, strict=True)]
        words = np.empty(len(numbers), np.int64)
        pointers = words.ctypes.data + 8 * np.arange(len(numbers))
        indices = np.array(numbers, np.intp)
        return indices, np.array(offsets, np.int64), words, pointers, pointers.ctypes.data

    def replay(self, values: Sequence[int], stream: int) -> None:
        try:
            tables = self._spare.pop()
        except IndexError:
            tables = self._new_tables()
        (numbers, offsets, words, _, table), device = tables, self._device
        np.add(np.array((0, *values), np.int64)[numbers], offsets, words)
        for index, command in enumerate(self._commands):
            if isinstance(command, _LaunchCommand):
                kernel, function, grid, first, fallback = command
                try:
                    device.launch(kernel, function, grid, table + 8 * first, stream)
                except LaunchRefusedError as refusal:
                    if fallback is None:
                        raise
                    self._commands[index] = other = fallback(refusal.fault)
                    other.replay(values, stream)
            elif isinstance(command, Recording):
                command.replay(values, stream)
            elif isinstance(command, _ZeroCommand):
                device.zero(int(words[command.first]), command.nbytes, stream)
            else:
                for step in command.steps:
                    for kernel, function, grid, first, _ in command.launches:
                        words[first] = step
                        device.launch(kernel, function, grid, table + 8 * first, stream)
        self._spare.append(tables)
