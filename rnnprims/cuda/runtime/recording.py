"""A call's launches, worked out once for its shape and then replayed.

What changes from call to call, mostly addresses, is recorded as a *variable* plus an offset. The
driver takes a pointer to each argument, so all launches share one copy of each such word, and a
replay writes only those.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cuda.codegen.jit import CudaKernel
from rnnprims.cuda.runtime.driver import Device, LaunchRefusedError

_OFFSET_BITS = 80
_STEP = -1 << _OFFSET_BITS  # the word that holds a loop's step
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_MOST_WORDS = 32764 // 8  # of a kernel's parameters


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


class _ArgumentBlock:
    """The memory that the driver reads: a step, the values, the words that follow from them and the
    constants, and at `table` a pointer into those for each of a recording's words."""

    def __init__(self, words: list[int], n_values: int) -> None:
        computed = dict.fromkeys([_STEP, *variables(n_values)])
        numbers = {word: (word + (1 << _OFFSET_BITS - 1)) >> _OFFSET_BITS for word in words}
        derived = [word for word, number in numbers.items() if number and word not in computed]
        constants = [word for word, number in numbers.items() if not number]
        self.derived = [(numbers[w] - 1, w - (numbers[w] << _OFFSET_BITS)) for w in derived]
        places = {word: place for place, word in enumerate([*computed, *derived, *constants])}
        self.places = [places[word] for word in words]
        memory = np.array([0] * (len(places) - len(constants)) + constants, np.int64)
        self._pointers = memory.ctypes.data + 8 * np.array(self.places, np.int64)
        self.words, self.table = memory.data, self._pointers.ctypes.data
        self.write = struct.Struct(f"{n_values + len(derived)}q").pack_into


class Recording:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._commands: list[_LaunchCommand | _ZeroCommand | _LoopCommand | Recording] = []
        self._words: list[int] = []
        self._spare: list[_ArgumentBlock] = []  # a replay takes one, so threads share none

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

    def loop(self, steps: range, jobs: Sequence[tuple[Any, ...]]) -> None:
        """For each step, launches each (kernel, grid, *arguments), with the step before those."""
        launches = [one for job in jobs for one in self._prepare(job[0], job[1], (_STEP, job[2:]))]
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
        if len(words) > _MOST_WORDS:
            raise ValueError(
                f"cell: expected fewer pieces and stages for CUDA, whose kernels take "
                f"{_MOST_WORDS} parameters at most; found {len(words)}"
            )
        launch = _LaunchCommand(kernel, self.device.load(kernel), grid, len(self._words))
        self._words += words
        return [launch] if all(grid) else []

    def replay(self, values: Sequence[int], stream: int) -> None:
        try:
            arguments = self._spare.pop()
        except IndexError:
            arguments = _ArgumentBlock(self._words, len(values))
        words, table, device = arguments.words, arguments.table, self.device
        arguments.write(words, 8, *values, *[values[i] + offset for i, offset in arguments.derived])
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
                device.zero(words[arguments.places[command.first]], command.nbytes, stream)
            else:
                for step in command.steps:
                    words[0] = step
                    for kernel, function, grid, first, _ in command.launches:
                        device.launch(kernel, function, grid, table + 8 * first, stream)
        self._spare.append(arguments)
