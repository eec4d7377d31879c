"""One request's life: it is prepared, and then generated or encoded on the fleet's workers."""
