"""The host for a C program: a network as a header and an object file."""
