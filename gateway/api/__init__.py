"""The dialects. Each translates a body into the plain types of `gateway.requests`, and its results into a reply."""
