"""Images: from a file's bytes to the rows of a step."""
