"""What the screens of `kvrelay status` are made of."""

from rich.table import Table
from rich.text import Text

from kvrelay.cli.terminal.safe_text import one_line


def plain_table(*headings: str) -> Table:
    """A heading that begins with > is of a column of numbers."""
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
    return table


def safe_line(words: str, style: str = "") -> Text:
    return Text(one_line(words), style)


def duration(ms: float) -> str:
    return f"{ms / 1000:,.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"
