"""From Python functions to machine code for a GPU."""
