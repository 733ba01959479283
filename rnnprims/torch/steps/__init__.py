"""From a user's PyTorch step to a cell. `call.py` has `scan`, and says what each file does."""
