"""A network as files for a C program."""

import os
from pathlib import Path

import numpy as np

from rnnprims.conf.chain import packed_size
from rnnprims.conf.platforms import platform_of
from rnnprims.conf.rnn import has_bf16_products
from rnnprims.conf.target import INSTRUCTION_SETS
from rnnprims.network.archive import write_files
from rnnprims.network.model import Model
from rnnprims.network.packing import pack_for
from rnnprims.runtime import forks, options

_MOST_BYTES = 2**31 - 2**26  # of weights, since code reaches them by 32-bit offsets


def export_model(
    model: Model, initial: list[np.ndarray] | None, folder: str | os.PathLike, name: str,
    isa: str | None, target: str | None,
) -> None:  # fmt: skip
    with forks.uninterrupted():
        from rnnprims.hosts.c import header, library

    options.instance("folder", folder, str | os.PathLike, "a path")
    header.check_name(name)
    batches = [state.shape[1] for state in initial or ()]
    if 0 in batches or len(set(batches) - {1}) > 1:
        raise ValueError(f"initial_state: expected one batch of 1 or more, found {batches}")
    # A program must ask for AMX before it runs, so that is the default only where it changes bits.
    wants_amx = has_bf16_products(model.desc, INSTRUCTION_SETS["avx512_amx"])
    platform = platform_of(target, isa, wants_amx)
    conf = library.conf_for(model.desc, platform.target)
    if (size := packed_size(conf)) > _MOST_BYTES:
        raise ValueError(f"weights: expected at most {_MOST_BYTES:,} bytes packed, found {size:,}")
    text, code = library.build(name, conf, platform, pack_for(conf, model.weights), initial or [])
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_files(
        {
            Path(folder, f"{name}.o"): lambda file: file.write(code),
            Path(folder, f"{name}.h"): lambda file: file.write(text.encode()),
        }
    )
