"""How large a step may be. Running out of memory makes it smaller for a while."""

FIRST_PATIENCE = 32  # steps
LONGEST_PATIENCE = 1024
TOO_LARGE = "The worker ran out of memory on this request, even alone. Shorten it, or give the worker more room."


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only on some devices, and this package does without torch."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


class Limits:
    def __init__(self, seats: int, tokens: int) -> None:
        self._full = seats, tokens
        self.restore()

    def restore(self) -> None:
        self.seats, self.tokens = self._full
        self._patience = FIRST_PATIENCE
        self._calm = 0  # steps since the limits last changed
        self._grown = False

    def shrink(self, seats: int, tokens: int) -> None:
        """A step of this size did not fit."""
        self.tokens = max(1, min(self.tokens, tokens) // 2)
        if tokens <= 2 * seats:  # otherwise it was mostly prompts, and shorter chunks may be enough
            self.seats = max(1, seats // 2)
        if self._grown:
            self._patience = min(2 * self._patience, LONGEST_PATIENCE)
        self._calm, self._grown = 0, False

    def relax(self) -> None:
        """A step did fit."""
        self._calm += 1
        if self._calm < self._patience:
            return
        if (self.seats, self.tokens) == self._full:
            self.restore()
        else:
            self.seats, self.tokens = min(2 * self.seats, self._full[0]), min(2 * self.tokens, self._full[1])
            self._calm, self._grown = 0, True
