"""The format of a saved network, which docs/saving.md specifies.

Every version that was ever written must stay readable. So the keys of a version are spelled out
here, not taken from the classes, and a new option needs a new version.
"""

import json
import os
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnprims.cells import BUILT_IN, Activation, Cell, is_built_in
from rnnprims.cells.activations import ONNX_FORMULAS
from rnnprims.conf.desc import RnnDesc, cell_digest, check_cell_digest, input_dtype, programs_of
from rnnprims.conf.layout import plain_shapes
from rnnprims.network.archive import Archive, open_regular_file, write_files
from rnnprims.network.model import Model, stored_model
from rnnprims.network.output import ALL_STEPS, checked_flip, checked_merge
from rnnprims.runtime import arrays, options, pickling
from rnnprims.weights.plain import PlainWeights
from rnnprims.weights.rounding import stored_types

FORMAT, VERSION = "rnnprims", 3  # a file has the lowest version that will do
MAX_HEADER_BYTES = 1 << 20

_HEADER_KEYS = ("format", "version", "class", "cell", "network", "initial_state", "flip_output")
NETWORK_KEYS = (
    "input_size", "hidden_size", "num_layers", "direction", "merge", "bias", "skip_input",
    "batch_first", "dropout", "dtype", "weights_dtype",
)  # fmt: skip
_ACTIVATION_KEYS = ("activations", "reverse_activations")
CELL_KEYS = {
    "Rnn": (*_ACTIVATION_KEYS, "clip"),
    "Lstm": (*_ACTIVATION_KEYS, "clip", "peephole", "proj_size", "coupled", "cell_clip"),
    "Gru": (*_ACTIVATION_KEYS, "clip", "linear_before_reset", "attention"),
    "LayerNormLstm": ("zoneout", "recurrent_dropout", "eps"),
    "LayerNormGru": ("zoneout", "recurrent_dropout", "eps"),
    "SLstm": ("heads",),
    "MinGru": ("positive",),
    "Sru": ("project_input", "highway_scale"),
    "user": ("name", "gates", "states"),
}
_CELLS_OF_VERSION_1 = ("Rnn", "Lstm", "Gru", "user")
_BYTE = np.dtype(np.uint8)


class SavedNetwork(NamedTuple):
    """`kind` names the network's class."""

    kind: str
    model: Model
    initial_state: list[np.ndarray] | None
    flip_output: bool | str
    merge_output: str | None


def write(path: str | os.PathLike, saved: SavedNetwork) -> None:
    header, members = _contents(saved)
    text = np.frombuffer(json.dumps(header).encode(), _BYTE)
    write_files({_as_path(path): lambda file: np.savez(file, header=text, **members)})


def _contents(saved: SavedNetwork) -> tuple[dict[str, Any], dict[str, Any]]:
    desc = saved.model.desc
    version, _ = _lowest_version(desc, saved.flip_output, saved.merge_output)
    if digest := cell_digest(desc):
        version = 3
    header = {
        "format": FORMAT,
        "version": version,
        "class": saved.kind if is_built_in(desc.cell) else "Network",
        "cell": _describe_cell(desc.cell),
        "network": {key: getattr(desc, key) for key in _network_keys(version)},
        "initial_state": saved.initial_state is not None,
        "flip_output": saved.flip_output,
        "merge_output": saved.merge_output,
        "digest": digest,
    }
    members = {}
    for name, index, key, _, _ in _weight_members(desc):
        members[name] = _to_disk(saved.model.weights[index][key])
    for index, state in enumerate(saved.initial_state or ()):
        members[f"initial_state/{index}"] = _to_disk(state)
    return {key: header[key] for key in _header_keys(version)}, members


def read(path: str | os.PathLike, cell: Cell | None) -> SavedNetwork:
    if not isinstance(cell, Cell | None):
        raise TypeError(f"cell: expected an instance of a cells.Cell, found {cell!r}")
    with open_regular_file(_as_path(path)) as file:
        try:
            archive = Archive(file)
            return _read(_read_header(archive), {*archive.sizes} - {"header"}, archive.read, cell)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from error
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{os.fspath(path)}: the file is damaged: {error!r}") from error


def _pickled(model: Model) -> tuple[Any, ...]:
    """A network or a stream holds this, beside its own options and state."""
    header, members = _contents(SavedNetwork("Network", model, None, False, None))
    cell = model.desc.cell if header["cell"]["type"] == "user" else None
    return header, members, cell, model.engine


def _unpickled(header: Any, members: Any, cell: Cell | None, engine: str) -> Model:
    def read(name: str, dtype: np.dtype, shape: Any) -> np.ndarray:
        return arrays.check(name, members.get(name), dtype, shape)

    return _read(header, set(members), read, cell).model.on_engine(engine)


pickling.register("model", Model, _pickled, _unpickled)


def _read(
    header: dict[str, Any], unread: set[str], read: Callable[..., np.ndarray],
    given_cell: Cell | None,
) -> SavedNetwork:  # fmt: skip
    cell = _read_cell(header["cell"], given_cell)
    desc = RnnDesc(cell, **_record("network", header["network"], _network_keys(header["version"])))
    flip = checked_flip(header["flip_output"], desc)
    merge = checked_merge(header.get("merge_output"), desc)
    lowest, addition = _lowest_version(desc, flip, merge)
    if header["version"] < lowest:
        raise ValueError(f"version: expected {lowest} for {addition}, found {header['version']}")
    cell_type = header["cell"]["type"]
    kinds = ["Network", *{cell_type.upper()} & {"RNN", "LSTM", "GRU"}]
    kind = options.choice("class", header["class"], kinds)

    cells = desc.num_layers * desc.num_directions
    weights: PlainWeights = [{} for _ in range(cells)]

    def take(name: str, dtype: np.dtype, shape: tuple[int | None, ...]) -> np.ndarray:
        unread.discard(name)
        values = read(name, _disk_dtype(dtype), shape)
        return values.astype(values.dtype.newbyteorder("="), "C", copy=False).view(dtype)

    for name, index, key, dtype, shape in _weight_members(desc):
        weights[index][key] = take(name, dtype, shape)
    states = None
    if options.flag("initial_state", header["initial_state"]):
        states = [
            take(f"initial_state/{index}", np.dtype(desc.dtype), (cells, None, width))
            for index, width in enumerate(desc.state_sizes)
        ]
    if unread:
        raise ValueError(f"expected only the arrays that the header implies, found {min(unread)!r}")
    check_cell_digest(desc, _read_digest(header.get("digest"), cell_type, header["version"]))
    return SavedNetwork(kind, stored_model(desc, weights), states, flip, merge)


def _lowest_version(desc: RnnDesc, flip: bool | str, merge: str | None) -> tuple[int, str]:
    """The first version that can hold this network, and something that no earlier one can."""
    if desc.input_weights_dtype:
        return 3, "input_weights_dtype"
    cell = _describe_cell(desc.cell)
    activations = [name for key in _ACTIVATION_KEYS for name, *_ in cell.get(key) or ()]
    additions = {
        f"the cell {cell['type']}": cell["type"] not in _CELLS_OF_VERSION_1,
        "int16 weights": "int16" in (desc.weights_dtype or ()),
        "fpmath": desc.fpmath != "strict",
        f"flip_output={ALL_STEPS!r}": flip == ALL_STEPS,
        "merge_output": merge is not None,
        **{name: name not in ONNX_FORMULAS for name in activations},
    }
    return next(((2, name) for name, is_used in additions.items() if is_used), (1, ""))


def _header_keys(version: int) -> tuple[str, ...]:
    return _HEADER_KEYS + ("merge_output",) * (version > 1) + ("digest",) * (version > 2)


def _network_keys(version: int) -> tuple[str, ...]:
    return NETWORK_KEYS + ("fpmath",) * (version > 1) + ("input_weights_dtype",) * (version > 2)


def _read_header(archive: Archive) -> dict[str, Any]:
    """The format and the version are checked first: a later version may change all the rest."""
    if "header" not in archive.sizes:
        raise ValueError("expected a saved network, found an archive without its header")
    if (size := archive.sizes["header"]) > MAX_HEADER_BYTES:
        raise ValueError(f"header: expected at most {MAX_HEADER_BYTES} bytes, found {size}")
    text = archive.read("header", _BYTE, (None,)).tobytes()
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"header: expected JSON: {error}") from error
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError("expected a saved network, found the header of another format")
    if (version := options.integer("version", header.get("version"), 1)) > VERSION:
        raise ValueError(
            f"version: expected at most {VERSION}, found {version}, which needs a newer rnnprims"
        )
    return _record("header", header, _header_keys(version))


def _record(name: str, value: Any, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict) or set(value) != set(keys):
        found = list(value) if isinstance(value, dict) else arrays.describe(value)
        raise ValueError(f"{name}: expected the keys {list(keys)}, found {found}")
    return value


def _describe_cell(cell: Cell) -> dict[str, Any]:
    name = type(cell).__name__
    if not is_built_in(cell):
        return {"type": "user", "name": name, "gates": [*cell.gates], "states": [*cell.states]}
    values = {key: getattr(cell, key) for key in CELL_KEYS[name]}
    for key in values.keys() & _ACTIVATION_KEYS:
        values[key] = values[key] and [[each.name, *each.parameters] for each in values[key]]
    return {"type": name, **values}


def _read_cell(described: Any, given: Cell | None) -> Cell:
    found = described.get("type") if isinstance(described, dict) else described
    kind = options.choice("cell type", found, CELL_KEYS)
    values = dict(_record("cell", described, ("type", *CELL_KEYS[kind])))
    del values["type"]
    if kind == "user":
        if given is None:
            raise ValueError(
                f"cell: expected an instance of the user-defined cell {values['name']!r}, "
                "as in load(path, cell=...), found None"
            )
        for key in ("gates", "states"):  # the class may have been renamed
            if (names := list(getattr(given, key))) != values[key]:
                raise ValueError(f"cell: expected the {key} {values[key]}, found {names}")
        return given
    if given is not None:
        raise ValueError(f"cell: expected None, since the file has the built-in cell {kind}")
    for key in _ACTIVATION_KEYS:
        if values.get(key) is not None:
            values[key] = [_read_activation(key, entry) for entry in values[key]]
    return BUILT_IN[kind](**values)


def _read_digest(found: Any, cell_type: str, version: int) -> list[float] | None:
    is_expected = cell_type == "user" and version > 2
    if not isinstance(found, list if is_expected else type(None)):
        raise ValueError(f"digest: expected {'a list' if is_expected else None}, found {found!r}")
    return found and [options.real("digest", number) for number in found]


def _read_activation(key: str, entry: Any) -> Activation:
    if not isinstance(entry, list) or not 1 <= len(entry) <= 3:
        raise ValueError(f"{key}: expected a name and its parameters, found {entry!r}")
    return Activation(*entry)


def _weight_members(desc: RnnDesc) -> Iterator[tuple[str, int, str, np.dtype, tuple[int, ...]]]:
    """Each stored weight: its name in the file, its cell and key, its dtype and its shape."""
    for index, shapes in enumerate(plain_shapes(desc)):
        layer = index // desc.num_directions
        dtypes = desc.layer_dtype(layer), input_dtype(desc, layer)
        types = stored_types(dict(shapes), *dtypes, programs_of(desc)[0])
        for key, (dtype, shape) in types.items():
            yield f"weights/{index}/{key}", index, key, dtype, shape


def _disk_dtype(dtype: np.dtype) -> np.dtype:
    """Little-endian. The .npy format has no bfloat16, so its bits are kept as integers."""
    return np.dtype("<u2") if dtype.name == "bfloat16" else dtype.newbyteorder("<")


def _to_disk(array: np.ndarray) -> np.ndarray:
    on_disk = _disk_dtype(array.dtype)
    return array.view(on_disk.newbyteorder("=")).astype(on_disk, "C", copy=False)


def _as_path(path: object) -> Path:
    return Path(options.instance("path", path, str | os.PathLike, "a str or a Path"))
