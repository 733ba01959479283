"""Keras's recurrent layers on our kernels. Importing this loads neither Keras nor a backend.

model = swap_layers(model)  # then fit, predict, save and export it as before
"""

from rnnprims.keras.importer import from_keras as from_keras
from rnnprims.keras.swap import restore_layers, swap_layers

__all__ = ["restore_layers", "swap_layers"]
