"""A model's files: the hub, folders, tokenizers and weight formats."""
