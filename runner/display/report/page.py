"""The report's page: which runs it is about, their leaderboards, and its scripts and styles."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runner.common.files.json_files import strict
from runner.common.secrets import Secrets, is_secret
from runner.common.status import Status
from runner.display.board import Board, Cell, Column, number_cell, setting_cells, status_cell
from runner.display.comparison import labels_by_row
from runner.display.documents import standings_document
from runner.display.report.charts import Charts, Context, Point
from runner.display.report.details import details_of
from runner.display.standings import (
    INTERVAL,
    caveats,
    conclusion,
    interval_cell,
    metric_board,
    overview_board,
    p_cell,
    verdict_text,
)
from runner.display.sweeps import (
    front_board,
    params_text,
    status_counts,
    sweep_conclusions,
    value_text,
    verdict_lines,
)
from runner.display.text import elapsed, number, printable
from runner.results import compare
from runner.results.compare import Comparison, Score
from runner.results.curves import Curves, read_curves
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.groups import Selection, marked_label
from runner.results.metrics import mirrors_accuracy
from runner.results.query import sort
from runner.results.ranking import has_rank, is_repeated, losses_of, ranked, varied_keys
from runner.results.standings import Standing, Standings
from runner.store.sweep_records import SweepRecord
from runner.version import __version__

MARK = '<meta name="generator" content="runner report">'
"""Tells a report from a user's own file, which must not be overwritten unasked."""
_MEDIA_BYTES = 12_000_000
"""The byte budget for the pictures and texts of all runs together."""
_CURVE_BUCKETS = 600


class Overview:
    """The runs and sweeps that were named, with the sweeps' trials.

    Args:
        named: What the user asked for.
        top: How many of the best runs are featured, with their curves and details.
        keys: The settings by which to group repeats. By default, all that differ.
    """

    def __init__(self, named: Sequence[RunOrSweep], top: int, keys: Sequence[str] = ()) -> None:
        self.sweeps = [entry for entry in named if isinstance(entry, SweepEntry)]
        single = [entry for entry in named if isinstance(entry, RunEntry)]
        selections = [Selection([sweep]) for sweep in self.sweeps]
        by_sweep = [selection.runs for selection in selections]
        self.runs = [*single, *(trial for trials in by_sweep for trial in trials)]
        labelled = zip(self.runs, compare.labels_of(self.runs), strict=True)
        self.labels = {run: marked_label(run, label) for run, label in labelled}
        self.title = f"{len(self.runs):,} runs compared"
        if len(named) == 1:
            self.title = self.labels[single[0]] if single else named[0].name
        # Take a run from each source in turn, so that one sweep doesn't crowd out the rest.
        turns = [turn for runs in (sort(single, "best"), *by_sweep) for turn in enumerate(runs)]
        self.featured = [run for _, run in sorted(turns, key=lambda turn: turn[0])][:top]
        self.curves: dict[str, Curves] = {
            self.labels[run]: read_curves(run, _CURVE_BUCKETS, update_run=True)
            for run in self.featured
        }
        leaders = [*single, *(trials[0] for trials in by_sweep if trials)]
        self.leaders = Comparison(sort(leaders, "best"), brief=True) if len(leaders) > 1 else None
        """The runs that were named, and the best trial of each sweep."""
        self.differing_keys = set(compare.keys_of(compare.differing_settings(self.runs)))
        self.provenance = compare.provenance_of(self.runs, list(self.labels.values()))
        self.provenance.warnings.extend(line for each in selections for line in each.caveats)
        selection = Selection(named, repeats=True, keys=keys)
        self.choices = selection.choices
        self.standings: Standings | None = Standings.of_runs(selection.runs, keys)
        """The groups of repeats. None without repeats, or if a lone sweep's section shows them."""
        has_repeats = any(len(group.counted) > 1 for group in self.standings.groups)
        has_own = len(named) == 1 and selection.has_repeated_sweep
        if not keys and (has_own or not has_repeats):
            self.standings = None

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for e in (*self.sweeps, *self.runs) for note in e.notes))

    def statistics(self) -> dict[str, object]:
        """For `--json`: the means and tests of the runs that were named, and of each sweep."""

        def document(standings: Standings) -> dict[str, object]:
            return standings_document(standings, standings.on_each(every=True))

        sweeps = {}
        for sweep in self.sweeps:
            if record := sweep.current_record():
                with sweep.noting_damage("sweep.json"):
                    sweeps[record["dir"]] = document(Standings.of_sweep(record))
        statistics = self.standings and document(self.standings)
        return {"statistics": statistics, "sweeps": sweeps, "warnings": self.provenance.warnings}


def render_report(overview: Overview, title: str | None = None, rows: bool = False) -> str:
    """The whole page. It includes samples of the user's data only with `rows`."""
    runs, featured, labels, charts = overview.runs, overview.featured, overview.labels, Charts()
    best_step = runs[0].best["step"] if len(runs) == 1 and runs[0].best else None
    curves = charts.add_curves(overview.curves, featured[0].monitored, best_step) if runs else []
    sweeps = []
    for sweep in overview.sweeps:
        if record := sweep.current_record():
            with sweep.noting_damage("sweep.json"):
                sweeps.append(_sweep_section(sweep, record, charts))
    differing, room = overview.differing_keys, _MEDIA_BYTES // max(1, len(featured))
    details = [details_of(run, labels[run], differing, charts, room, rows) for run in featured]
    # A run that allowed a typed secret, or is older than that check, has it in its settings.
    typed = {(k, str(v)) for run in runs for k, v in run.settings.items() if isinstance(v, str)}
    secrets = Secrets((), values=[value for key, value in typed if is_secret(key, value)])
    chart_data = secrets.hide(json.dumps(strict(charts.data), separators=(",", ":")))
    scripts = [get_plotlyjs().replace("</script", "<\\/script"), _asset("report.js")]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.finalize = lambda value: (
        value if isinstance(value, Markup) else secrets.hide(printable(value))
    )
    environment.filters["number"] = number
    return environment.from_string(_asset("report.html")).render(
        title=title or overview.title,
        runs=len(runs),
        notes=overview.notes,
        board=overview.leaders and _runs_board(overview.leaders, labels),
        differences=overview.provenance.warnings,
        choices=overview.choices,
        standings=overview.standings and _standings_section(overview.standings),
        sweeps=sweeps,
        curves=curves,
        best_step=best_step,
        details=details,
        made=f"{datetime.now():%Y-%m-%d %H:%M}",
        version=__version__,
        mark=Markup(MARK),
        style=Markup(_asset("report.css")),
        scripts=[Markup(script) for script in scripts],
        hashes=Markup(" ".join(map(_hash, scripts))),
        charts=Markup(chart_data.replace("<", "\\u003c")),
    )


def _runs_board(comparison: Comparison, labels: Mapping[RunEntry, str]) -> Board:
    keys, scores = comparison.keys, comparison.shown_scores
    names = [score.name for score in scores]
    scores = [score for score in scores if not mirrors_accuracy(score.name, names)]
    provenance = compare.provenance_of(comparison.runs, comparison.labels)
    about = labels_by_row(comparison) | provenance.rows
    # The main scores come before the settings, which may take up the rest of the width.
    main = [score for score in scores if any(score.name == r.monitored for r in comparison.runs)]
    for split in ("val/", "test/"):
        first = [s for s in scores if s.name.startswith(split) and not s.name.endswith("/loss")][:1]
        main += [score for score in first if score not in main]
    others = [score for score in scores if score not in main]

    def cells(scores: list[Score], place: int) -> list[Cell]:
        return [number_cell(score.values[place], place in score.best) for score in scores]

    rows = []
    for place, (run, values) in enumerate(zip(comparison.runs, comparison.settings, strict=True)):
        row = [Cell(labels[run], style="name"), status_cell(run.status)]
        row += [*cells(main, place), *setting_cells(values, keys)]
        row += [Cell(texts[place]) for texts in about.values()]
        rows.append([*row, *cells(others, place), number_cell(run.steps)])
    before, after = ([Column(s.name, better=s.mode) for s in each] for each in (main, others))
    return Board(["run", "status", *before, *keys, *about, *after, "steps"], rows)


def _standings_section(standings: Standings) -> Context:
    metrics = standings.on_each()
    return {
        "board": overview_board(standings, metrics),
        "metrics": [
            (each.metric, conclusion(standings, each), metric_board(standings, each))
            for each in metrics
        ],
        "caveats": caveats(standings, [each.metric for each in metrics]),
    }


def _sweep_section(entry: SweepEntry, sweep: SweepRecord, charts: Charts) -> Context:
    settings, trials, best, metric = ranked(sweep), sweep["trials"], sweep["best"], sweep["metric"]
    keys = varied_keys(settings)
    repeated, standings = is_repeated(sweep), Standings.of_sweep(sweep)
    standing = standings.on(str(metric))
    rows, points = [], []
    for place, setting in enumerate(settings, 1):
        own = [trials[at] for at in setting["trials"]]
        params, mean, is_ranked = setting["params"], setting["mean"], has_rank(setting)
        numbers = ", ".join(map(str, setting["trials"]))
        seconds = sum(trial.get("seconds") or 0 for trial in own)
        row = [Cell(str(place), place) if is_ranked else Cell("-"), Cell(numbers, own[0]["number"])]
        row += [Cell(value_text(params.get(key, "-")), params.get(key), "setting") for key in keys]
        row.append(number_cell(mean, is_ranked and place == 1))
        if repeated:
            row.append(number_cell(setting["spread"]))
            row += _test_cells(standing, place - 1) if is_ranked else [Cell("-")] * 3
        row.append(status_cell(own[0]["status"] if len(own) == 1 else setting["status"]))
        row.append(number_cell(max(trial.get("steps") or 0 for trial in own)))
        row.append(Cell(elapsed(seconds), seconds))
        rows.append(row)
        if mean is not None:
            about = ", ".join(f"{key}={value_text(value)}" for key, value in params.items())
            point = Point(params, mean, f"trial {numbers}: {about}", "unranked")
            if is_ranked:
                point = point._replace(role="best" if place == 1 else "ranked")
            points.append(point)
    score = Column(f"{metric} (mean)" if repeated else str(metric), better=sweep["mode"])
    tests = ["sd", INTERVAL, "adjusted p", "against the best"] if repeated else []
    noun = "trials" if repeated else "trial"
    board = Board(["rank", noun, *keys, score, *tests, "status", "steps", "time"], rows)
    shares = sweep.get("importance") or {}
    figures = []
    for key in sorted(keys, key=lambda key: -shares.get(key, 0)):
        if having := [point for point in points if key in point.params]:
            note = f"importance {shares[key]:.0%}" if key in shares else ""
            figures.append(charts.add_parameter(key, str(metric), having) | {"note": note})
    failed = [trial for trial in trials if trial["status"] == Status.FAILED]
    tiles = [("trials", f"{len(trials):,}", status_counts(trials))]
    if best:
        tiles.insert(0, (f"best {metric}", number(best["value"]), f"trial {best['trial']}"))
        tiles += [(key, value_text(v), "in the best trial") for key, v in best["params"].items()]
    return {
        "entry": entry,
        "metric": metric,
        "tiles": tiles,
        "command": best["command"] if best else None,
        "refit": best.get("refit") if best else None,
        "board": board,
        "conclusions": verdict_lines(sweep) if repeated else sweep_conclusions(sweep),
        "front": _front_section(sweep, charts) if sweep.get("front") else None,
        "standings": _standings_section(standings) if repeated and standings.groups else None,
        "charts": figures,
        "any_unranked": any(point.role == "unranked" for point in points),
        "failures": [(trial["number"], trial["error"] or "") for trial in failed],
    }


def _front_section(sweep: SweepRecord, charts: Charts) -> Context:
    """The front's table, and the first objective against each of the others."""
    (first, *others), points = sweep["objectives"], []
    for setting in (each for each in sweep["settings"] if losses_of(each, sweep)):
        values, is_front = setting["objectives"], setting["number"] in sweep["front"]
        point = Point({**values}, values[first] or 0, params_text(setting), "ranked")
        points.append(point._replace(role="best") if is_front else point)
    figures = [charts.add_parameter(name, first, points, most_ticks=0) for name in others]
    return {"board": front_board(sweep), "metric": first, "charts": figures}


def _test_cells(standing: Standing, place: int) -> list[Cell]:
    tested = standing.differences[place]
    p = p_cell(tested.p_adjusted if tested else None)
    return [interval_cell(standing, place), p, Cell(verdict_text(standing, place))]


def _asset(name: str) -> str:
    return (files("runner.display.report") / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """The script's hash for the page's security policy, which lets no other script run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
