"""runner ls, show, compare and report"""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.arguments import Debug, Json
from runner.cli.reporter import Reporter, reporting

if TYPE_CHECKING:
    from runner.results.entries import Entry

Runs = Annotated[
    list[str],
    typer.Argument(metavar="RUN_OR_SWEEP...", help="Folders, names or id prefixes, or `last`."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", "-m", help="The curves to draw: val/loss, loss, 'val/*' or '*'."),
]
_MAX_NOTES = 20


def ls(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FOLDER|SWEEP]... [CONDITION]...",
            help="Where to look, and what to keep: model=cnn, 'val/accuracy>0.9', 'name=res*'.",
        ),
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Only runs with this status; several with commas.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option("--where", "--filter", "-w", help="Another condition.")
    ] = None,
    sort: Annotated[
        str, typer.Option("--sort", "-s", help="age, best, name, steps, a metric or a setting.")
    ] = "age",
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="The opposite order.")] = False,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, help="Only the first so many.")
    ] = None,
    trials: Annotated[
        bool, typer.Option("--trials", help="List each sweep's trials in its place.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List runs and sweeps, with the settings that differ."""
    gc.disable()  # All that is imported or read is kept, so a collection would only cost time.
    with reporting(as_json, debug) as report:
        from runner.display.listing import show_listing
        from runner.results import query
        from runner.results.compare import differing_settings
        from runner.results.entries import read_entries
        from runner.results.find import folders_to_list
        from runner.store.places import is_folder

        places = [word for word in words or [] if not query.is_condition(word) or is_folder(word)]
        conditions = [word for word in words or [] if word not in places] + (where or [])
        every = read_entries(folders_to_list(places, trials))
        entries = query.select(every, conditions + query.status_conditions(status or []))
        entries = query.sort(entries, sort, reverse)[:limit]
        settings = differing_settings(entries, brief=True)
        if as_json:
            from runner.display.documents import listed

            report.document(list(map(listed, entries, settings)))
        elif entries:
            show_listing(report.output, entries, settings, [sort, *map(query.key_of, conditions)])
        elif every:
            report.output.note(f"None of the {len(every):,} runs here fits.")
        else:
            report.output.note("There are no runs here yet. Start one with `runner train`.")
        _warn_of_damage(report, entries)


def show(
    run: Annotated[
        str, typer.Argument(metavar="[RUN_OR_SWEEP]", help="A folder, name, id prefix or `last`.")
    ] = "last",
    metric: Metrics = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Watch it until it stops.")
    ] = False,
    depth: Annotated[int, typer.Option(min=0, help="How deep the layer tree goes.")] = 3,
    top: Annotated[int, typer.Option(min=1, help="The rows of a sweep's leaderboard.")] = 20,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a run's results and curves, or a sweep's leaderboard."""
    with reporting(as_json, debug) as report:
        from runner.common.status import Status
        from runner.display import documents, run_view
        from runner.results.curves import read_curves, watch
        from runner.results.entries import RunEntry, read_entries
        from runner.results.find import locate
        from runner.results.metric_names import matching

        [entry] = read_entries([locate(run)])
        if follow and entry.status is Status.RUNNING:
            run_view.follow(report.output, watch(entry), metric or [])
            [entry] = read_entries([entry.path])
        if isinstance(entry, RunEntry):
            curves = read_curves(entry, 1000 if as_json else None, update_run=True)
            if as_json:
                names = (
                    matching(list(curves), metric)
                    if metric
                    else [n for n in curves if n != "epoch"]
                )
                report.document(documents.run_document(entry, {n: curves[n] for n in names}))
            else:
                run_view.show_run(report.output, entry, curves, metric or [], depth)
        elif as_json:
            report.document({**(entry.current_record() or entry.result), "notes": entry.notes})
        else:
            run_view.show_sweep(report.output, entry, top)
        _warn_of_damage(report, [entry])


def compare(
    runs: Runs,
    metric: Metrics = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each run.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Put runs' settings, metrics and curves side by side."""
    with reporting(as_json, debug) as report:
        from runner.display import documents
        from runner.display.comparison import show_comparison
        from runner.errors import UserError
        from runner.results.compare import Comparison, runs_to_compare
        from runner.results.entries import read_entries
        from runner.results.find import locate_all

        if as_csv and as_json:
            raise UserError("Give either --csv or --json.")
        named = read_entries(locate_all(runs))
        comparison = Comparison(runs_to_compare(named))
        if not comparison.runs:
            raise UserError(f"{named[0].path} has no trial to compare yet.")
        if as_json:
            report.document(documents.comparison_document(comparison))
        elif as_csv:
            report.output.console.file.write(documents.comparison_csv(comparison))
        else:
            show_comparison(report.output, comparison, metric or [])
        _warn_of_damage(report, [*named, *comparison.runs])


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
        from runner.display.report.page import render_report
        from runner.display.text import counted
        from runner.results.entries import read_entries
        from runner.results.find import locate_all
        from runner.results.overview import Overview

        path = _report_path(output)
        overview = Overview(read_entries(locate_all(runs)), top)
        write_text(path, render_report(overview, title), durable=False)
        _warn_of_damage(reporter, [*overview.sweeps, *overview.runs])
        size = f"{path.stat().st_size / 1e6:.1f} MB"
        reporter.output.note(f"Wrote {output}: {counted(len(overview.runs), 'run')}, {size}.")
        folders = [str(run.path.absolute()) for run in overview.runs]
        reporter.document({"file": str(path.absolute()), "runs": folders, "notes": overview.notes})


def _report_path(output: str) -> Path:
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


def _warn_of_damage(report: Reporter, entries: Iterable["Entry"]) -> None:
    notes = list(dict.fromkeys(note for entry in entries for note in entry.notes))
    for note in notes[:_MAX_NOTES]:
        report.output.warn(note)
    if len(notes) > _MAX_NOTES:
        report.output.warn(f"{len(notes) - _MAX_NOTES:,} more files can't be read.")
