"""Plain, rounded and packed weights, and other libraries' orders of gates."""
