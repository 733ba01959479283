"""Chooses what the driver does with its arguments, and reports a failure."""

import math
import os
import sys
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import rnnprims as rp
from rnnprims.cli import options
from rnnprims.cli.options import SUBJECT, Argument, refuse_others
from rnnprims.cli.precompile import precompile
from rnnprims.cli.problems import list_cases, run_cases
from rnnprims.cli.trial import measure_speed
from rnnprims.runtime import arrays, cache, extras


def _run(arguments: list[Argument]) -> None:
    keys = {argument.key for argument in arguments}
    subjects = [argument.text for argument in arguments if argument.key == SUBJECT]
    models = [text for text in subjects if text.lower().endswith(".onnx") or os.path.isfile(text)]
    if "help" in keys:
        options.show_help()
    elif "version" in keys:
        print(f"rnnprims {rp.__version__}")
    elif "precompile" in keys:
        if subjects:
            raise ValueError(f"--precompile: expected no problem or file, found {subjects[0]}")
        refuse_others(arguments, options.ACTIONS, "with --precompile")
        precompile()
    elif keys & options.EXPORT.keys():
        if "export" not in keys:
            refuse_others(arguments, keys - options.EXPORT.keys(), "without --export")
        if len(subjects) != 1:
            raise ValueError(f"--export: expected one saved network or ONNX file, found {subjects}")
        _export(Path(subjects[0]), arguments)
    elif models:
        if len(subjects) > 1:
            raise ValueError(f"{models[0]}: expected an ONNX file alone, found {subjects}")
        _run_onnx(Path(models[0]), arguments)
    else:
        refuse_others(arguments, options.FOR_PROBLEMS, "with a problem; it is for an ONNX file")
        if keys.isdisjoint(options.SOURCES):
            arguments.append(Argument(SUBJECT, options.BUILT_IN_PROBLEM, (), ""))
        run_cases(list_cases(arguments))


def _nodes_of(model: Path) -> Sequence[object]:
    try:
        from rnnprims.onnx import recurrent_nodes
    except ImportError as error:
        raise ImportError(extras.missing(str(model), "onnx", error)) from error
    return recurrent_nodes(model)


def _import_node(model: Path, nodes: Sequence[object], node: str | None) -> rp.Network:
    """Exporters also use numbers as names. A number is a position wherever it can be one."""
    return rp.from_onnx(model, int(node) if node and node in map(str, range(len(nodes))) else node)


def _export(model: Path, arguments: list[Argument]) -> None:
    is_saved = model.suffix.lower() == ".npz" or zipfile.is_zipfile(model)
    keys = [*options.EXPORT, *["node"] * (not is_saved)]
    refuse_others(arguments, keys, f"to export {'a saved network' if is_saved else 'an ONNX node'}")
    ((_, held),) = options.with_options(arguments)
    given = {key: argument.values[0] for key, argument in held.items()}
    folder, name = given["export"], given.get("name", model.stem)
    paths = [folder / f"{name}.{suffix}" for suffix in "ho"]
    if any(os.path.exists(path) and path.samefile(model) for path in paths):
        raise ValueError(f"--export: expected files of its own, found the model, {model}")
    network = (
        rp.load(model) if is_saved else _import_node(model, _nodes_of(model), given.get("node"))
    )
    print(f"network  {network}", flush=True)
    network.export(folder, name, isa=given.get("isa"), target=given.get("target"))
    print(*(f"saved    {path}" for path in paths), sep="\n")


def _run_onnx(model: Path, arguments: list[Argument]) -> None:
    flags = options.TIMING | options.ONNX
    refuse_others(arguments, flags, "with an ONNX file; it is for a problem")
    ((_, held),) = options.with_options(arguments)
    if "threads" in held and (count := len(held["threads"].values)) > 1:
        raise ValueError(f"--threads: expected one value with an ONNX file, found {count}")
    threads, seconds, source, node, target = (
        held[key].values[0] if key in held else flags[key].default
        for key in ("threads", "seconds", "input", "node", "output")
    )
    rp.set_num_threads(threads or rp.get_num_threads())
    nodes = _nodes_of(model)
    if source is None or source.suffix.lower() == ".npz":
        refuse_others(arguments, [*options.TIMING, "input"], "with a whole ONNX model")
        _survey(model, nodes, source, seconds)
        return
    if target:
        _check_target(target, model, [each.values[0] for each in arguments if each.key == "input"])
    _run_node(_import_node(model, nodes, node), source, target, seconds)


def _survey(model: Path, nodes: Sequence[object], source: Path | None, seconds: float) -> None:
    """Lists the nodes, and times the model. With no `source` of inputs, the list is enough."""
    if not nodes:
        raise ValueError(f"{model}: expected an RNN, LSTM or GRU node, found none")
    for position, node in enumerate(nodes):
        print(f"{position}: {node}", flush=True)
    try:
        from rnnprims.cli.onnx_model import compare

        compare(model, source, seconds)
    except BrokenPipeError:
        raise
    except (ImportError, OSError, ValueError) as error:
        if source is not None:
            raise
        warnings.warn(f"the model was not timed: {error}", stacklevel=1)


def _check_target(target: Path, model: Path, sources: Sequence[Path]) -> None:
    """It must be no input, by any name or link. A model's external data lies beside the model or,
    in a download cache, beside what that links to."""
    from rnnprims.onnx.model import ModelFile, external_location

    file, inputs = ModelFile(model), dict.fromkeys(sources, "--input") | {model: "the model"}
    for location in filter(None, map(external_location, file.tensors())):
        for folder in {model.parent, model.resolve().parent}:
            inputs[folder / location] = "the model's external data"
    for path, what in inputs.items():
        if os.path.exists(target) and os.path.exists(path) and target.samefile(path):
            raise ValueError(f"--output: expected a file of its own, found {what}, {path}")


def _run_node(network: rp.Network, source: Path, target: Path | None, seconds: float) -> None:
    with source.open("rb") as file:
        try:
            x = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged header can raise whatever Python's parser does
            raise ValueError(f"{source}: expected an array in .npy format: {error}") from error
    x = arrays.convert(str(source), x, np.dtype(network.desc.dtype))
    print(f"network  {network}", flush=True)
    with options.at(str(source)):
        y, _ = network(x)
    print(f"output   {y.dtype} {y.shape}, from {x.shape}")
    if target is not None:
        with target.open("wb") as saved:  # given a path, NumPy would add a suffix
            np.save(saved, y)
        print(f"saved    {target}")
    print(measure_speed(lambda: network(x), network.desc, math.prod(x.shape[:-1]), seconds).line)


def _say(message: object) -> None:
    """One line on the standard error, however many the message has."""
    line = "; ".join(part.strip() for part in str(message).splitlines())
    print(f"rnnprims: {line}", file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result, and 2 if there is no result."""

    def announce(_kernel: str) -> None:
        if cache.compilations() == before + 1:
            _say("compiling kernels; later runs will load them from the cache")

    before, words = cache.compilations(), sys.argv[1:] if arguments is None else arguments
    cache.listeners.append(announce)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            _run(options.read_arguments((word, "") for word in words))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left. Without this, Python's own flush at exit would complain as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ArithmeticError, ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        _say(f"error: {str(error) or type(error).__name__}")
        return 1 if type(error) is ArithmeticError else 2
    finally:
        cache.listeners.remove(announce)
    return 0
