"""Text on its way to token ids and back: prompts, incremental decoding and stop strings."""
