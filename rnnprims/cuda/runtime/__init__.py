"""The driver, device memory and launches."""
