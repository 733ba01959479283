"""Other libraries' models, as networks."""
