"""One module for each dialect. Each turns a request into a generation, and its deltas into replies."""
