"""The responses that `previous_response_id` can name."""


class Store:
    """In memory, bounded, and private to each API key."""
