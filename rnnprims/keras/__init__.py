"""Keras's recurrent layers. Keras itself is never imported."""

from rnnprims.keras.importer import from_keras as from_keras
