"""The look that all tables share."""

from collections.abc import Mapping

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from runner.display.text import literal


def new_table(
    title: str | None = None, show_header: bool = True, caption_justify: JustifyMethod = "center"
) -> Table:
    heading = None if title is None else literal(title, "bold")
    table = Table(title=heading, title_justify="left", box=box.ROUNDED, border_style="dim")
    table.show_header, table.caption_justify = show_header, caption_justify
    return table


def settings_table(title: str, rows: Mapping[str, object]) -> Table:
    """Names on the left, values on the right."""
    table = new_table(title, show_header=False)
    table.min_width = min(len(title), 78)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(literal(name), value if isinstance(value, Text) else literal(value))
    return table
