"""A worker's process: its HTTP routes, its streams and its drain."""
