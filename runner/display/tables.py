"""The look that all tables share."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from runner.display.text import literal


def new_table(title: str | None = None, **options: Any) -> Table:
    heading = None if title is None else literal(title, "bold")
    return Table(
        title=heading, title_justify="left", box=box.ROUNDED, border_style="dim", **options
    )


def settings_table(title: str, rows: Mapping[str, Any]) -> Table:
    """Names on the left, values on the right."""
    table = new_table(title, show_header=False, min_width=min(len(title), 78))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(literal(name), value if hasattr(value, "plain") else literal(value))
    return table
