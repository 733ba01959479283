"""The hosts. Each describes its own buffers and threads to an executable, and no more."""
