"""The HTTP process: its routes, what happens around each of them, and its shutdown."""
