"""What a pickle names."""

import importlib
import pickle
import pickletools
import sys

PUBLIC = ("rnnprims", "rnnprims.cells", "rnnprims.torch", "rnnprims.onnx")
OTHERS = {"numpy", "ml_dtypes", "torch", "tests", "__builtin__", "copy_reg"}


def private_names(data):
    """In a pickle of protocol 2 or 3, which has each name as one argument."""
    found = {tuple(arg.split()) for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    return {
        (module, name)
        for module, name in found
        if module.partition(".")[0] not in OTHERS | sys.stdlib_module_names
        and not (module in PUBLIC and name in importlib.import_module(module).__all__)
    }


def through_public_names(value):
    data = pickle.dumps(value, 2)  # as torch.save does
    assert not private_names(data)
    return pickle.loads(data)
