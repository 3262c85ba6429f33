"""Plain tables on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from qtool.cli import console
from qtool.errors import printable


def print_table(
    words: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """The columns named in `words` come first; those in `numbers` are aligned to the right."""
    ruled = console.out.is_terminal and not console.out.options.ascii_only
    table = Table(box=box.SIMPLE_HEAD if ruled else None, show_edge=False, pad_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.out.print()
    console.out.print(table)
