"""Amounts of memory, as people write and read them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)


def parse_size(value: object) -> int:
    """A size in bytes: `8GB` is 8 * 1000**3 and `8 GiB` is 8 * 1024**3. Only an integer may go without a unit."""
    size = value if isinstance(value, int) else 0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if size < 1024:  # so little is a slip, such as 8 or 8B for 8GB
        raise ValueError(f"{value!r} is not a size; write one like 8GB, 8 GiB or 512MiB")
    return size


def parse_limit(value: object) -> int | float:
    """A size as bytes, or a share (`0.8` or `80%`) as a float."""
    text = str(value).strip()
    if match := re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text):
        share = float(match[1]) / (100 if match[2] else 1)
        if 0 < share <= 1:
            return share
    try:
        return parse_size(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a size or a share; write one like 8GB, 8 GiB, 0.8 or 80%") from None


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
