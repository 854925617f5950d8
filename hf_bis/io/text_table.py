"""Tables for a terminal."""

from collections.abc import Sequence

from hf_bis.errors import printable


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align a header and its rows: the first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def format_size(size: float) -> str:
    """Bytes in the decimal units in which disks and GPUs are sold."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
