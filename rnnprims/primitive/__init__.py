"""The primitive API, in oneDNN's style."""

from rnnprims.primitive import backward, forward  # noqa: F401  (one of which `Primitive(pd)` makes)
