"""runner report and plot: the commands that write a file about runs."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from runner.cli.command import Debug, Json, reporting
from runner.cli.results import GroupBy, Runs, split_keys, warn_of_damage
from runner.common.files.addresses import with_addresses
from runner.common.files.atomic import replacing, write_text, writing
from runner.common.files.paths import as_private_as, local_path, refuse_foreign
from runner.common.words import argument, counted
from runner.errors import UserError, import_extra
from runner.results.entries import SweepEntry, read_entries
from runner.results.find import locate_all
from runner.store.bucket import fetch_runs

_INCHES = (1, 20)
BandKind = StrEnum("BandKind", ["sd", "ci", "range", "none"])


def report(
    runs: Runs,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Default: report.html")
    ] = None,
    title: Annotated[str | None, Option(help="The page's heading.")] = None,
    top: Annotated[
        int, Option(min=1, help="How many of the best runs get curves and details.")
    ] = 10,
    group_by: GroupBy = None,
    rows: Annotated[
        bool, Option("--rows", help="Include rows, texts and images from your files.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as reporter:
        from runner.display.report.page import MARK, Overview, render_report

        path = _output_file(output or "report.html", "HTML", (".html", ".htm"), bare=True)
        if not output:
            refuse_foreign(path, MARK.encode())
        overview = Overview(read_entries(locate_all(runs)), top, split_keys(group_by))
        fetch_runs([entry.path for entry in (*overview.sweeps, *overview.featured)], "artefacts")
        page = with_addresses(render_report(overview, title, rows))
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as([run.path / "run.json" for run in overview.featured if rows], path):
            write_text(path, page, durable=False)
        reporter.output.warn_each(overview.provenance.warnings)
        warn_of_damage(reporter, [*overview.sweeps, *overview.runs])
        size = f"{path.stat().st_size / 1e6:.1f} MB"
        reporter.output.note(f"Wrote {path}: {counted(len(overview.runs), 'run')}, {size}.")
        folders = [str(run.path.absolute()) for run in overview.runs]
        if as_json:
            document = {"file": str(path.absolute()), "runs": folders, "notes": overview.notes}
            reporter.document(document | overview.statistics())


def plot(
    runs: Runs,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="PDF, PNG, SVG or -. Default: figure.pdf"),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option("--metric", "-m", help="A panel for each: val/loss, loss or 'val/*'."),
    ] = None,
    group_by: GroupBy = None,
    band: Annotated[
        BandKind,
        Option("--band", "--spread", help="One sd, the mean's 95% interval, or lowest to highest."),
    ] = BandKind.sd,
    x: Annotated[
        str, Option("--x", metavar="KEY", help="epoch, seconds, parameters, a metric or a setting.")
    ] = "step",
    log_x: Annotated[
        bool | None, Option("--log-x/--linear-x", help="The x axis. By default, as fits.")
    ] = None,
    log: Annotated[
        bool | None, Option("--log/--linear", help="The y axis. By default, as fits.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(help="A line's name in the legend; give one for each.")
    ] = None,
    title: Annotated[str | None, Option(help="The figure's heading.")] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="In inches: 3.3x2.5.")] = None,
    top: Annotated[int, Option(min=1, max=40, help="The most lines to draw.")] = 8,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from runner.display.by_setting import SIZES, SettingContent
        from runner.display.figure import CREATOR, FigureContent, render_figure
        from runner.results.compare import labels_of
        from runner.results.groups import Selection
        from runner.results.standings import Standings

        path, inches = None, _inches(size)
        if output != "-":
            path = _output_file(output or "figure.pdf", "PDF, PNG or SVG", (".pdf", ".png", ".svg"))
            import_extra("matplotlib", "plot")
        if path and not output:
            refuse_foreign(path, f"/Creator ({CREATOR})".encode())
        named, keys = read_entries(locate_all(runs)), split_keys(group_by)
        swept = [key for each in named if isinstance(each, SweepEntry) for key in each.swept_keys]
        selection = Selection(named, True, [*keys, *(swept if x in SIZES else [x])])
        standings = Standings.of_runs(selection.runs, keys)
        if is_one_sweep := len(named) == 1 and named[0].kind == "sweep":
            standings.sort_best_first()
        sources = zip((entry.path for entry in named), labels_of(named), strict=True)
        names = {} if keys or is_one_sweep else dict(sources)
        content: FigureContent
        if x in SIZES or len({str(run.group_settings.get(x)) for run in selection.runs}) > 1:
            content = SettingContent(standings.runs, keys, metric or [], top, x, band)
        else:
            content = FigureContent(standings, metric or [], top, x, band, names)
        if label and len(label) != len(content.labels):
            lines = "".join(f"\n  {each}" for each in content.labels)
            raise UserError(f"Give --label once for each line, in this order:{lines}")
        content.labels = label or content.labels
        log_x = content.is_log_x(log_x)
        if not path or report.output.is_live:
            report.output.show(content.in_terminal(log, log_x))
        if path:
            drawing = render_figure(content, path.suffix[1:].lower(), title, log, log_x, inches)
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, durable=False) as partial:
                partial.write_bytes(drawing)
        for choice in selection.choices:
            report.output.note(choice)
        warnings = content.warnings + selection.caveats
        report.output.warn_each(warnings)
        warn_of_damage(report, [*named, *selection.runs])
        wrote = f"{counted(len(content.groups), 'line')} of {', '.join(content.panels)}"
        if path:
            report.output.note(f"Wrote {path}: {wrote}.")
        about = {"choices": selection.choices, "warnings": warnings}
        file = {"file": path and str(path.absolute()), "x": x, "log_x": log_x, "band": band}
        report.document(file | {"ticks": content.ticks, "lines": content.lines()} | about)


def _output_file(output: str, kind: str, suffixes: Sequence[str], bare: bool = False) -> Path:
    """Check that `-o` has one of `suffixes`. With `bare`, a new file may have no suffix."""
    path = local_path(output, "-o")
    if path.is_dir():
        file = argument(path / f"report{suffixes[0]}")
        raise UserError(f"{output} is a folder. Name a file: -o {file}")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise UserError(f"Can't write to {path.parent}: {folder} is not a folder.")
    is_bare = not path.suffix.strip(".0123456789") and not path.exists()
    if path.suffix.lower() not in suffixes and not (bare and is_bare):
        raise UserError(
            f"{output} is no {kind} file by its name. Name one that is: "
            f"-o {argument(path.with_suffix(suffixes[0]))}\n"
            "`runner report` writes HTML, `runner plot` figures, and `runner compare` tables."
        )
    return path


def _inches(size: str | None) -> tuple[float, float] | None:
    if size is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*)[x,](\d+\.?\d*)", size.lower())
    if not found or not all(_INCHES[0] <= float(side) <= _INCHES[1] for side in found.groups()):
        raise UserError(
            f"--size takes a width and a height of {_INCHES[0]} to {_INCHES[1]} inches, "
            f"as in 3.3x2.5, not '{size}'."
        )
    return float(found[1]), float(found[2])
