"""Attention over the paged KV cache. Each back end is one module with an `attend` function."""
