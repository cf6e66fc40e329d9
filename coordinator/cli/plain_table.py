"""Tables of up to thousands of rows, which Rich would take seconds to lay out."""

from collections.abc import Sequence

from rich.cells import cell_len

from p2p.sanitization import strip_control_characters


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    """Print `rows` under `header`. A column that has a number is aligned on the right, and floats get one decimal."""

    def format_cell(cell: str | float) -> str:
        return strip_control_characters(cell) if isinstance(cell, str) else f"{cell:,.{int(isinstance(cell, float))}f}"

    columns = []
    for column in zip(header, *rows, strict=True):
        texts, is_numeric = list(map(format_cell, column)), not all(isinstance(cell, str) for cell in column)
        width = max(map(cell_len, texts))
        paddings = (" " * (width - cell_len(text)) for text in texts)
        columns.append([pad + text if is_numeric else text + pad for pad, text in zip(paddings, texts, strict=True)])
    print("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))
