"""Passes that pack their own weights, as the PyTorch modules' do."""

import numpy as np

import rnnprims as rp
from rnnprims.conf.layout import is_matrix
from rnnprims.conf.parameters import ROW_MAJOR
from rnnprims.conf.ports import Arguments, Convention, sequence_forms
from rnnprims.primitive.engines import new_entry


def row_major(weights):
    return tuple(
        np.ascontiguousarray(a.reshape(len(a), -1).T) if is_matrix(name, a.shape) else a
        for cell in weights
        for name, a in cell.items()
    )


def like_weights(parameters, weights):
    """The reverse of that."""
    found = iter(parameters)
    return [
        {
            n: (next(found).T if is_matrix(n, a.shape) else next(found)).reshape(a.shape)
            for n, a in c.items()
        }
        for c in weights
    ]


def run_one_pass(desc, prop_kind="forward_inference", overwrites=False, **arguments):
    convention = Convention(sequence_forms(desc), ROW_MAJOR, overwrites=overwrites)
    return new_entry(rp.PrimitiveDesc(desc, prop_kind).conf, convention)(*Arguments(**arguments))
