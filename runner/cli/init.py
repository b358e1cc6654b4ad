"""runner init"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from runner.cli.common import Debug, Json, reporting


def init(
    folder: Annotated[str, typer.Argument(metavar="[DIR]", help="It need not exist.")] = ".",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a starter project, with its own model and data."""
    with reporting(as_json, debug) as report:
        from runner.cli.scaffold import write_project
        from runner.common.files import FORMAT

        path = Path(folder).expanduser()
        written, kept = write_project(path)
        for name in sorted([*written, *kept]):
            report.output.line(f"{'kept ' if name in kept else 'wrote'} {path / name}")
        enter = "" if path.samefile(".") else f"cd {shlex.quote(str(path))} && "
        report.output.line(f"Next: {enter}runner train")
        report.document(
            {"format": FORMAT, "dir": str(path.absolute()), "files": written, "kept": kept}
        )
