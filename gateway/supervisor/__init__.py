"""Puts workers in the fleet and takes them out: local processes, discovered ones, and reloads."""
