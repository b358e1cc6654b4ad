"""Means, intervals and tests, as tables and in plain words."""

from collections.abc import Sequence

from runner.common.trees import is_within
from runner.common.words import argument, counted, first_few
from runner.display.board import Board, Cell, Column, number_cell, setting_cells
from runner.display.scores import NOTATION, heading, score
from runner.display.text import setting_text
from runner.results.groups import Group, repeat_of, varied_settings
from runner.results.ranking import lag
from runner.results.standings import Standing, Standings
from runner.results.uncertainty import LEVEL, Difference, Estimate, Verdict

INTERVAL = f"{LEVEL:.0%} CI"
_VERDICTS = {
    Verdict.CLEAR: "clearly {side}",
    Verdict.BORDERLINE: "borderline",
    Verdict.NOISE: "within noise",
    Verdict.TOO_FEW: "too few repeats",
    Verdict.NO_SPREAD: "no spread",
}
_CONCLUSIONS = {
    Verdict.CLEAR: "That is beyond the noise",
    Verdict.BORDERLINE: "That is borderline: with {among}, it may be noise",
    Verdict.NOISE: "That is within the noise",
    Verdict.TOO_FEW: "There are too few repeats to tell that from noise",
    Verdict.NO_SPREAD: "Every repeat gave the same difference, so there is no noise to test it by",
}


def group_label(group: Group) -> str:
    pairs = (f"{key}={setting_text(value, 6)}" for key, value in group.settings.items())
    return " ".join(pairs) or "all runs"


def spread(found: Estimate) -> float | None:
    if NOTATION.get().spread == "sd":
        return found.sd
    return found.interval[1] - found.mean if found.interval else None


def spread_name(in_words: bool = False) -> str:
    if NOTATION.get().spread == "sd":
        return "their standard deviation" if in_words else "sd"
    return f"half the width of their {LEVEL:.0%} confidence interval" if in_words else INTERVAL


def mean_text(metric: str, found: Estimate) -> str:
    mean, margin = score(metric, found.mean), spread(found)
    return mean if margin is None else f"{mean} ± {score(metric, margin)}"


def interval_cell(standing: Standing, place: int) -> Cell:
    if (found := standing.estimates[place]) is None or found.interval is None:
        return Cell("-")
    low, high = found.interval
    return Cell(f"[{score(standing.metric, low)}, {score(standing.metric, high)}]", low)


def verdict_text(standing: Standing, place: int) -> str:
    """How a group stands against the leader."""
    if (found := standing.differences[place]) is None:
        return ""
    sides = ("worse", "better") if standing.mode else ("lower", "higher")
    return _VERDICTS[found.verdict].format(side=sides[standing.is_ahead(place)])


def p_cell(p: float | None) -> Cell:
    return Cell("-" if p is None else f"{p:.3f}" if p >= 0.001 else f"{p:.0e}", p)


def conclusion(standings: Standings, standing: Standing) -> list[str]:
    """The leader against its closest rival, or each group against the baseline, in words."""
    rivals = {place: each for place, each in enumerate(standing.differences) if each}
    if standings.has_baseline:
        return [_against_leader(standings, standing, *rival) for rival in rivals.items()]
    entrants = [group.runs[0].entrant for group in standings.groups]
    rivals = {
        at: each for at, each in rivals.items() if not (e := entrants[at]) or e["role"] != "out"
    }
    if not rivals:
        return []
    sign = 1 if standing.mode == "min" else -1
    losses = {place: sign * each.mean for place, each in enumerate(standing.estimates) if each}
    place = min(rivals, key=lambda at: (lag(entrants[at]), losses[at]))
    found = rivals.pop(place)
    text = _against_leader(standings, standing, place, found)
    if unclear := sum(each.verdict is not Verdict.CLEAR for each in rivals.values()):
        text += f" Its lead over {counted(unclear, 'other group')} isn't clear"
        text += "." if found.verdict is Verdict.CLEAR else " either."
    return [text]


def _against_leader(standings: Standings, standing: Standing, place: int, found: Difference) -> str:
    one, other = (group_label(standings.groups[at]) for at in (standing.leader or 0, place))
    verbs = ("leads", "trails") if standing.mode else ("is above", "is below")
    claim = (
        f"{verbs[standing.is_ahead(place)]} {other} by {score(standing.metric, abs(found.mean))}"
    )
    text = f"On {heading(standing.metric)}, {one} {claim if found.mean else f'ties with {other}'}. "
    count = standings.contenders
    among = f"{count - 1} comparisons" if standings.has_baseline else f"{count} to choose from"
    text += _CONCLUSIONS[found.verdict].format(among=among)
    return f"{text} ({_evidence(standing.metric, found)})."


def _evidence(metric: str, found: Difference) -> str:
    if found.p is None or found.interval is None:
        return found.over
    low, high = sorted(-end if found.mean < 0 else end for end in found.interval)
    test = "paired t test" if found.paired else "Welch's unpaired t test"
    text = f"{INTERVAL} {score(metric, low)} to {score(metric, high)}; {test} over {found.over}"
    text += f", p = {p_cell(found.p).text}"
    if found.p_adjusted != found.p:
        text += f", adjusted {p_cell(found.p_adjusted).text}"
    return text


def metric_board(standings: Standings, standing: Standing) -> Board:
    """A row for each group, with its mean, interval and test on one metric."""
    rows, is_adjusted = [], standings.contenders > 2
    for place, group in enumerate(standings.groups):
        found, tested = standing.estimates[place], standing.differences[place]
        row = _group_cells(group, standings.keys, found.n if found else 0)
        if found is None:
            row += [Cell("-"), Cell("-")]
        else:
            is_best = _is_best(standings, standing, place)
            row.append(
                Cell(mean_text(standing.metric, found), found.mean, "best" if is_best else "")
            )
            row.append(interval_cell(standing, place))
        row.append(number_cell(tested.mean, metric=standing.metric) if tested else Cell(""))
        row.append(p_cell(tested.p_adjusted) if tested else Cell(""))
        is_baseline = standings.has_baseline and place == 0
        rows.append([*row, Cell("baseline" if is_baseline else verdict_text(standing, place))])
    mean = Column(f"mean ± {spread_name()}", better=standing.mode)
    p = "adjusted p" if is_adjusted else "p"
    title = f"{heading(standing.metric)}, {'last value' if standing.is_last else 'best weights'}"
    heads: list[str | Column] = [*standings.keys, "n", mean, INTERVAL, "difference", p, "verdict"]
    return Board(heads, rows, title=title)


def overview_board(
    standings: Standings, metrics: Sequence[Standing], leader: str = "Bold"
) -> Board:
    """A row for each group, and a column for each metric. `leader` says how that is marked."""
    rows = []
    for place, group in enumerate(standings.groups):
        most = max((found.n for each in metrics if (found := each.estimates[place])), default=0)
        cells = [_estimate_cell(standings, standing, place, most) for standing in metrics]
        rows.append([*_group_cells(group, standings.keys, most), *cells])
    caption = f"Means over n repeats at their best weights, ± {spread_name(in_words=True)}."
    if last := [standing.metric for standing in metrics if standing.is_last]:
        caption += f" Last values: {', '.join(last)}."
    if len(rows) > 1:
        chosen = f"the best setting on {standings.sweep['metric']}" if standings.sweep else ""
        chosen = "the baseline" if standings.has_baseline else chosen
        caption += f" {leader}: {chosen or 'the best mean'}. †: not clearly different from it."
    scores = [Column(heading(standing.metric), better=standing.mode) for standing in metrics]
    return Board([*standings.keys, "n", *scores], rows, caption=caption)


def caveats(standings: Standings, metrics: Sequence[str]) -> list[str]:
    """Notes on runs that were left out, and on averaged runs that are not plain repeats."""
    notes = []
    left_out = [run for run in standings.runs if run.left_out]
    if names := [f"{run.label} ({run.left_out})" for run in left_out if not run.recorded]:
        notes.append(f"Left out, so the means are those of the other runs: {first_few(names)}.")
    if kept := [run for run in left_out if run.recorded]:
        notes.append(
            f"Only the {first_few(kept[0].recorded)} that the sweep recorded is used for "
            f"{first_few(f'{run.label} ({run.left_out})' for run in kept)}."
        )
    for metric in metrics:
        runs = (run for group in standings.groups if group.sample(metric) for run in group.counted)
        if few := first_few(run.label for run in runs if run.counted_metrics.get(metric) is None):
            notes.append(f"Left out of {metric}, which is undefined or missing: {few}.")
    if few := first_few(run.label for run in standings.runs if "selected" in (run.trial or ())):
        notes.append(f"Left out, as the search picked their settings by them: {few}.")
    if not standings.sweep:
        notes += _grouping_caveats(standings)
    return notes


def _grouping_caveats(standings: Standings) -> list[str]:
    notes, doubled = [], []
    mixed: dict[str, None] = {}
    for group in standings.groups:
        mixed |= dict.fromkeys(varied_settings(group.counted))
        if len(set(map(repeat_of, group.counted))) < len(group.counted):
            doubled.append(group_label(group))
    if mixed:
        notes.append(
            f"Runs in one group differ in {first_few(mixed)}, so they are no plain repeats. "
            f"To keep them apart: --group-by {argument(','.join([*standings.keys, *mixed]))}"
        )
    every = varied_settings([run for run in standings.runs if not run.left_out])
    if others := [key for key in every if key not in mixed and not is_within(key, *standings.keys)]:
        notes.append(f"The groups also differ in {first_few(others)}.")
    if few := first_few(doubled):
        notes.append(f"Runs with the same seed and fold are averaged, and count once: in {few}.")
    return notes


def _is_best(standings: Standings, standing: Standing, place: int) -> bool:
    is_ranked = standing.mode is not None or standings.sweep is not None or standings.has_baseline
    return place == standing.leader and is_ranked and any(standing.differences)


def _group_cells(group: Group, keys: Sequence[str], count: int) -> list[Cell]:
    """The group's settings, and how many of its repeats have a value."""
    every = len(set(map(repeat_of, group.runs)))
    text = str(every) if count == every else f"{count} of {every}"
    return [*setting_cells(group.settings, keys), Cell(text, count)]


def _estimate_cell(standings: Standings, standing: Standing, place: int, count: int) -> Cell:
    found = standing.estimates[place]
    if found is None:
        return Cell("-")
    text, tested = mean_text(standing.metric, found), standing.differences[place]
    text += f" (n={found.n})" if found.n != count else ""
    text += " †" if tested and tested.verdict is not Verdict.CLEAR else ""
    return Cell(text, found.mean, "best" if _is_best(standings, standing, place) else "")
