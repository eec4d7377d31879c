"""Runs the model that guesses: a draft model, or a checkpoint's multi-token head."""
