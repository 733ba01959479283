"""Takes a user's PyTorch step to a cell. `call.py` has `scan`, and says where each file comes in."""
