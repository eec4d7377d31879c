"""The runner for what paging cannot express. Each sequence keeps the cache that transformers makes for it."""
