"""runner init: a small project that trains as it is."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from runner.cli.command import Debug, Json, reporting
from runner.common.files.atomic import writing
from runner.common.files.json_files import FORMAT
from runner.common.files.paths import local_path
from runner.errors import UserError

_TEMPLATES = Path(__file__).with_name("starter")
_OPTIONAL = ("README.md", ".gitignore")
"""A project works without these files, so existing ones are kept and don't block `init`."""


def init(
    folder: Annotated[str, Argument(metavar="[DIR]", help="It need not exist.")] = ".",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        path = local_path(folder, "The folder")
        written, kept = _write_project(path)
        for name in sorted([*written, *kept]):
            report.output.line(f"{'kept ' if name in kept else 'wrote'} {path / name}")
        enter = "" if path.samefile(".") else f"cd {shlex.quote(str(path))} && "
        report.output.line(f"Next: {enter}runner train")
        files = {"files": written, "kept": kept}
        report.document({"format": FORMAT, "dir": str(path.absolute()), **files})


def _write_project(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the files that were written, and the existing ones that were kept."""
    templates = {
        path.relative_to(_TEMPLATES).as_posix().replace("gitignore", ".gitignore"): path
        for path in sorted(_TEMPLATES.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    present = [name for name in templates if os.path.lexists(folder / name)]
    blocking = [str(folder / name) for name in present if name not in _OPTIONAL]
    parents = {parent for name in templates for parent in (folder / name).parents}
    blocking += sorted(str(path) for path in parents if os.path.lexists(path) and not path.is_dir())
    if blocking:
        raise UserError(
            f"{', '.join(blocking)} would be overwritten, so nothing was written. "
            "Name a new folder: runner init DIR"
        )
    written = [name for name in templates if name not in present]
    for name in written:
        with writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                file.write(templates[name].read_bytes())
    return written, present
