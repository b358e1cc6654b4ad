"""The report's leaderboards, as tables that the page can sort."""

from collections.abc import Mapping

from runner.common.status import Status
from runner.display.board import Board, Cell, number_cell
from runner.display.comparison import labels_by_row
from runner.display.report.charts import Charts, Context, Point
from runner.display.standings import (
    INTERVAL,
    caveats,
    conclusion,
    interval_text,
    metric_board,
    overview_board,
    p_cell,
    verdict_text,
)
from runner.display.sweeps import status_counts, sweep_conclusions, value_text
from runner.display.text import duration, number, setting_text
from runner.results.compare import Comparison, Score
from runner.results.entries import RunEntry, SweepEntry
from runner.results.metric_names import mirrors_accuracy
from runner.results.provenance import provenance_of
from runner.results.ranking import has_rank, is_repeated, ranked, varied_keys
from runner.results.standings import Standing, Standings
from runner.store.sweep_records import SweepRecord


def runs_board(comparison: Comparison, labels: Mapping[RunEntry, str]) -> Board:
    keys, scores = comparison.keys, comparison.shown_scores
    names = [score.name for score in scores]
    scores = [score for score in scores if not mirrors_accuracy(score.name, names)]
    about = labels_by_row(comparison) | provenance_of(comparison.runs, comparison.labels).rows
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
        row = [Cell(labels[run], style="name"), Cell(run.status, style="status")]
        row += cells(main, place)
        row += [
            Cell(setting_text(values.get(key, "-"), 6), values.get(key), "setting") for key in keys
        ]
        row += [Cell(texts[place]) for texts in about.values()]
        rows.append([*row, *cells(others, place), number_cell(run.steps)])
    heads = ["run", "status", *(s.name for s in main), *keys, *about]
    heads += [*(score.name for score in others), "steps"]
    return Board(heads, rows, {score.name: score.mode for score in scores})


def standings_section(standings: Standings) -> Context:
    metrics = list(map(standings.on, standings.metrics()))
    return {
        "board": overview_board(standings, metrics),
        "metrics": [
            (each.metric, conclusion(standings, each), metric_board(standings, each))
            for each in metrics
        ],
        "caveats": caveats(standings, [each.metric for each in metrics]),
    }


def sweep_section(entry: SweepEntry, sweep: SweepRecord, charts: Charts) -> Context:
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
        row.append(Cell(own[0]["status"] if len(own) == 1 else setting["status"], style="status"))
        row.append(number_cell(max(trial.get("steps") or 0 for trial in own)))
        rows.append(
            [*row, Cell(duration(seconds) if seconds >= 60 else f"{seconds:.1f} s", seconds)]
        )
        if mean is not None:
            about = ", ".join(f"{key}={value_text(value)}" for key, value in params.items())
            label = f"trial {numbers}: {about}"
            points.append(
                Point(
                    params,
                    mean,
                    label,
                    "unranked" if not is_ranked else "best" if place == 1 else "ranked",
                )
            )
    scores = [f"{metric} (mean)", "sd", INTERVAL, "adjusted p", "against the best"]
    scores = scores if repeated else [str(metric)]
    heads = ["rank", "trials" if repeated else "trial", *keys, *scores, "status", "steps", "time"]
    shares = sweep.get("importance") or {}
    figures = []
    for key in sorted(keys, key=lambda key: -shares.get(key, 0)):
        if having := [point for point in points if key in point.params]:
            note = f"importance {shares[key]:.0%}" if key in shares else ""
            figures.append(charts.add_parameter(key, str(metric), having) | {"note": note})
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
        "board": Board(heads, rows, {scores[0]: sweep["mode"]}),
        "conclusions": [] if repeated else sweep_conclusions(sweep),
        "standings": standings_section(standings) if repeated and standings.groups else None,
        "charts": figures,
        "any_unranked": any(point.role == "unranked" for point in points),
        "failures": [
            (t["number"], t["error"] or "") for t in trials if t["status"] == Status.FAILED
        ],
    }


def _test_cells(standing: Standing, place: int) -> list[Cell]:
    found, tested = standing.estimates[place], standing.differences[place]
    interval = found.interval if found else None
    return [
        Cell(interval_text(interval), interval and interval[0]),
        p_cell(tested.p_adjusted if tested else None),
        Cell(verdict_text(standing, place)),
    ]
