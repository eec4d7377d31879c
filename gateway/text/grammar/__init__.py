"""Schemas, regexes and grammars on their way to llguidance: `rules` asks `checker`, which runs in a process apart."""
