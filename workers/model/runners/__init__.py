"""The ways to run a model: paged, one cache for each sequence, or as an encoder."""
