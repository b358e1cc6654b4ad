"""runner report"""

from pathlib import Path
from typing import Annotated

import typer

import runner
from runner.cli.common import Debug, Json, reporting
from runner.cli.looking import Runs, open_entries, show_notes


def report(
    runs: Runs,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ] = "report.html",
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
    top: Annotated[
        int, typer.Option(min=1, help="How many of the best runs get curves and details.")
    ] = 10,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write one HTML file, which works offline, about runs or sweeps."""
    with reporting(as_json, debug) as reporter:
        from runner.common.files import write_text
        from runner.display.report import Report

        path = _checked(output)
        page = Report(open_entries(runs), title, top)
        write_text(path, page.to_html(f"runner {runner.__version__}"), durable=False)
        show_notes(reporter, page.entries)
        size, count = path.stat().st_size, len(page.runs)
        reporter.output.note(
            f"Wrote {output}: {count:,} run{'' if count == 1 else 's'}, {size / 1e6:.1f} MB."
        )
        folders = [str(run.path.absolute()) for run in page.runs]
        reporter.document({"file": str(path.absolute()), "runs": folders, "notes": page.notes})


def _checked(output: str) -> Path:
    from runner.errors import UserError

    path = Path(output).expanduser()
    if path.is_dir():
        raise UserError(f"{output} is a folder. Name a file: -o {path / 'report.html'}")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{output} exists, and is no HTML file. Name another: -o report.html")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't write to {path.parent}: {error.strerror}.") from None
    return path
