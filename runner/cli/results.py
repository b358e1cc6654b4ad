"""The commands `ls`, `show` and `compare`."""

import gc
from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from runner.cli.command import Debug, Json, Reporter, reporting
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.results.entries import Entry

SpreadKind = StrEnum("SpreadKind", ["sd", "ci"])
Runs = Annotated[
    list[str], Argument(metavar="RUN_OR_SWEEP...", help="Folders, names or id prefixes, or `last`.")
]
Metrics = Annotated[
    list[str] | None,
    Option("--metric", "-m", help="The metrics to show: val/loss, loss, 'val/*' or '*'."),
]
GroupBy = Annotated[
    list[str] | None,
    Option("--group-by", "-g", metavar="KEY", help="Average the runs that agree in this setting."),
]
Markdown = Annotated[bool, Option("--markdown", help="Print a Markdown table.")]
Latex = Annotated[bool, Option("--latex", help="Print a LaTeX table.")]
Spread = Annotated[
    SpreadKind, Option(help="After ±: the standard deviation, or half the 95% interval.")
]
Digits = Annotated[int | None, Option(min=0, max=15, metavar="N", help="The metrics' decimals.")]
Percent = Annotated[bool, Option("--percent", help="Give accuracy and the like in percent.")]
_MAX_NOTES = 20


def ls(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[FOLDER|SWEEP]... [CONDITION]...",
            help="Where to look, and what to keep: model=cnn, 'val/accuracy>0.9', 'name=res*'.",
        ),
    ] = None,
    status: Annotated[
        list[str] | None, Option(help="Only runs with this status; several with commas.")
    ] = None,
    where: Annotated[
        list[str] | None, Option("--where", "--filter", "-w", help="Another condition.")
    ] = None,
    sort: Annotated[
        str, Option("--sort", "-s", help="age, best, name, steps, a metric or a setting.")
    ] = "age",
    reverse: Annotated[bool, Option("--reverse", "-r", help="The opposite order.")] = False,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=1, help="Only the first so many.")
    ] = None,
    trials: Annotated[
        bool, Option("--trials", help="List each sweep's trials in its place.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    gc.disable()  # All that is imported or read stays alive, so collecting only costs time.
    with reporting(as_json, debug) as report:
        from runner.display.listing import listed, show_listing
        from runner.results import query
        from runner.results.compare import differing_settings
        from runner.results.entries import read_entries
        from runner.results.find import folders_to_list

        places, conditions = query.split_words(words or [])
        conditions += where or []
        every = read_entries(folders_to_list(places, trials))
        entries = query.select(every, conditions + query.status_conditions(status or []))
        entries = query.sort(entries, sort, reverse)[:limit]
        settings = differing_settings(entries, brief=True)
        if as_json:
            report.document(list(map(listed, entries, settings)))
        elif entries:
            show_listing(report.output, entries, settings, [sort, *map(query.key_of, conditions)])
        elif every:
            report.output.note(f"None of the {len(every):,} runs here fits.")
        else:
            report.output.note("There are no runs here yet. Start one with `runner train`.")
        warn_of_damage(report, entries)


def show(
    run: Annotated[
        str, Argument(metavar="[RUN_OR_SWEEP]", help="A folder, name, id prefix or `last`.")
    ] = "last",
    metric: Metrics = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Watch it until it stops.")] = False,
    depth: Annotated[int, Option(min=0, help="How deep the layer tree goes.")] = 3,
    top: Annotated[int, Option(min=1, help="The rows of a sweep's leaderboard.")] = 20,
    spread: Spread = SpreadKind.sd,
    digits: Digits = None,
    percent: Percent = False,
    markdown: Markdown = False,
    latex: Latex = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from runner.cli.comparing import compare_named, set_notation, show_settings
        from runner.common.status import Status
        from runner.display import documents, run_view
        from runner.results.curves import read_curves, saved_points, update_running_trials, watch
        from runner.results.entries import RunEntry, SweepEntry, read_entries
        from runner.results.find import locate
        from runner.results.metrics import matching

        form = _one_form(markdown=markdown, latex=latex, json=as_json)
        [entry] = read_entries([locate(run, "artefacts")])
        if follow and entry.status is Status.RUNNING:
            run_view.follow(report.output, watch(entry), metric or [])
            [entry] = read_entries([entry.path])
        set_notation([entry], form, spread, digits, percent)
        if isinstance(entry, SweepEntry):
            update_running_trials(entry)
        if isinstance(entry, RunEntry) and (markdown or latex):
            compare_named(report, [entry], [], metric or [], form)
        elif isinstance(entry, RunEntry):
            curves = read_curves(entry, 1000 if as_json else None, update_run=True)
            if as_json:
                every = [name for name in curves if name != "epoch"]
                curves |= saved_points(entry)
                names = matching(list(curves), metric) if metric else every
                report.document(documents.run_document(entry, {n: curves[n] for n in names}))
            else:
                run_view.show_run(report.output, entry, curves, metric or [], depth)
        elif as_json:
            statistics = show_settings(report, entry, metric or [], None, form)
            record = entry.current_record() or entry.result
            report.document({**record, "statistics": statistics, "notes": entry.notes})
        elif form:
            if show_settings(report, entry, metric or [], top, form) is None:
                raise UserError(" ".join(entry.notes) or f"No setting of {run} has finished yet.")
        else:
            run_view.show_sweep(report.output, entry, top)
            if metric:
                show_settings(report, entry, metric, top, form)
        if isinstance(entry, SweepEntry) and (stored := entry.current_record()):
            with entry.noting_damage("sweep.json"):
                report.output.warn_each(stored.get("caveats", ()))
        warn_of_damage(report, [entry])


def compare(
    runs: Runs,
    metric: Metrics = None,
    group_by: GroupBy = None,
    baseline: Annotated[
        str | None, Option(metavar="X", help="Test against this run, sweep or group's value.")
    ] = None,
    fail_if_worse: Annotated[
        bool,
        Option("--fail-if-worse", help="Exit with 1 if one is clearly worse, 3 if it can't tell."),
    ] = False,
    spread: Spread = SpreadKind.sd,
    digits: Digits = None,
    percent: Percent = False,
    markdown: Markdown = False,
    latex: Latex = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with every digit.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from runner.cli.baseline import against_baseline
        from runner.cli.comparing import compare_named, set_notation
        from runner.results.entries import read_entries
        from runner.results.find import locate_all

        form = _one_form(csv=as_csv, markdown=markdown, latex=latex, json=as_json)
        if fail_if_worse and baseline is None:
            raise UserError("--fail-if-worse needs --baseline: a run, a sweep or a group's value.")
        named, keys = read_entries(locate_all(runs)), split_keys(group_by)
        gate = None if baseline is None else against_baseline(baseline, named, keys, metric or [])
        set_notation(named, form, spread, digits, percent)
        selection = compare_named(report, named, keys, metric or [], form, gate)
        warn_of_damage(report, [*(gate.named if gate else named), *selection.runs])
        if fail_if_worse and gate:
            raise Exit(gate.exit_code)


def split_keys(words: list[str] | None) -> list[str]:
    return list(dict.fromkeys(key.strip() for word in words or [] for key in word.split(",")))


def _one_form(**flags: bool) -> str:
    """The format's flag, such as `--csv`, or "" for the terminal."""
    given = [f"--{name}" for name, is_given in flags.items() if is_given]
    if len(given) > 1:
        raise UserError(f"Give either {' or '.join(given)}.")
    return "".join(given)


def warn_of_damage(report: Reporter, entries: Iterable["Entry"]) -> None:
    notes = list(dict.fromkeys(note for entry in entries for note in entry.notes))
    report.output.warn_each(notes[:_MAX_NOTES])
    if len(notes) > _MAX_NOTES:
        report.output.warn(f"{len(notes) - _MAX_NOTES:,} more files can't be read.")
