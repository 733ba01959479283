"""The primitive API, in oneDNN's style."""
