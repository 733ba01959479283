"""The host: its operating system, memory and threads, the kernel cache, and argument checks."""
