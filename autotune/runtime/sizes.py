"""Sizes as people read them."""


def format_size(size_bytes: float) -> str:
    for unit, unit_bytes in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size_bytes) >= unit_bytes:
            return f"{size_bytes / unit_bytes:.{2 if unit_bytes >= 2**30 else 1}f} {unit}"
    return f"{size_bytes:.0f} B"
