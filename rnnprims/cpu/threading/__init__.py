"""How threads share a call."""
