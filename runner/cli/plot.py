"""runner plot"""

import re
from enum import StrEnum
from typing import Annotated

import typer

from runner.cli.command import Debug, Json, reporting
from runner.cli.results import GroupBy, Runs, output_file, split_keys, warn_of_damage

_INCHES = (1, 20)


class BandKind(StrEnum):
    CI = "ci"
    SD = "sd"
    RANGE = "range"
    NONE = "none"


class Axis(StrEnum):
    STEP = "step"
    EPOCH = "epoch"


def plot(
    runs: Runs,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="PDF, PNG or SVG. Default: figure.pdf"),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option("--metric", "-m", help="A panel for each: val/loss, loss or 'val/*'."),
    ] = None,
    group_by: GroupBy = None,
    band: Annotated[
        BandKind,
        typer.Option(help="Around the mean: its 95% interval, one sd, or lowest to highest."),
    ] = BandKind.CI,
    x: Annotated[Axis, typer.Option("--x", help="The x axis.")] = Axis.STEP,
    log: Annotated[
        bool | None, typer.Option("--log/--linear", help="The y axis. By default, as fits.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="A line's name in the legend; give one for each.")
    ] = None,
    title: Annotated[str | None, typer.Option(help="The figure's heading.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In inches: 3.3x2.5.")] = None,
    top: Annotated[int, typer.Option(min=1, max=40, help="The most lines to draw.")] = 8,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Draw curves, with bands over repeats, as a figure for a paper."""
    with reporting(as_json, debug) as report:
        from runner.common.files.atomic import refuse_foreign, replacing, writing
        from runner.common.words import counted
        from runner.display.figure import CREATOR, CurveFigure
        from runner.display.figure_content import FigureContent
        from runner.errors import UserError, import_extra
        from runner.results.compare import labels_of
        from runner.results.entries import read_entries
        from runner.results.find import locate_all
        from runner.results.selection import Selection
        from runner.results.standings import Standings

        path = output_file(output or "figure.pdf", "PDF, PNG or SVG", (".pdf", ".png", ".svg"))
        if not output:
            refuse_foreign(path, f"/Creator ({CREATOR})".encode())
        inches = _inches(size)
        import_extra("matplotlib", "plot")
        named, keys = read_entries(locate_all(runs)), split_keys(group_by)
        selection = Selection(named, repeats=True, keys=keys)
        standings = Standings.of_runs(selection.members(), keys)
        if is_one_sweep := len(named) == 1 and named[0].kind == "sweep":
            standings.sort_best_first()
        sources = zip((entry.path for entry in named), labels_of(named), strict=True)
        names = {} if keys or is_one_sweep else dict(sources)
        content = FigureContent(standings, metric or [], top, x, band, names)
        if label and len(label) != len(content.labels):
            lines = "".join(f"\n  {each}" for each in content.labels)
            raise UserError(f"Give --label once for each line, in this order:{lines}")
        labels = label or content.labels
        picture = CurveFigure(content.panels, labels, x, title, log, inches)
        drawing = picture.render(path.suffix[1:].lower())
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as partial:
            partial.write_bytes(drawing)
        for choice in selection.choices:
            report.output.note(choice)
        warnings = content.warnings + selection.caveats
        for warning in warnings:
            report.output.warn(warning)
        warn_of_damage(report, [*named, *selection.runs])
        wrote = f"Wrote {path}: {counted(len(labels), 'line')} of {', '.join(content.panels)}."
        report.output.note(" ".join([wrote, content.about_bands]).strip())
        about = {"choices": selection.choices, "warnings": warnings}
        file = {"file": str(path.absolute()), "x": x, "band": band}
        report.document(file | {"lines": content.lines(labels)} | about)


def _inches(size: str | None) -> tuple[float, float] | None:
    from runner.errors import UserError

    if size is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*)[x,](\d+\.?\d*)", size.lower())
    if not found or not all(_INCHES[0] <= float(side) <= _INCHES[1] for side in found.groups()):
        raise UserError(
            f"--size takes a width and a height of {_INCHES[0]} to {_INCHES[1]} inches, "
            f"as in 3.3x2.5, not '{size}'."
        )
    return float(found[1]), float(found[2])
