"""Keras's recurrent layers on our kernels. Importing this loads neither Keras nor a backend.

After `swap_layers(model)`, fit, predict, save and export the model as before.
"""

from rnnprims.keras.importer import from_keras as from_keras
from rnnprims.keras.swap import restore_layers, swap_layers

__all__ = ["restore_layers", "swap_layers"]
