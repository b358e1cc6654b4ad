"""A sweep's leaderboard, from the content of sweep.json."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from runner.common.status import Status
from runner.common.words import argument
from runner.display.board import board_table
from runner.display.results import STATUS_STYLES
from runner.display.standings import (
    INTERVAL,
    caveats,
    conclusion,
    interval_text,
    overview_board,
    verdict_text,
)
from runner.display.tables import new_table
from runner.display.text import literal, number
from runner.results.groups import REPEAT_KEYS, group_by
from runner.results.ranking import has_rank, is_repeated, ranked, varied_keys
from runner.results.standings import Standings
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord

_BAR = 20
_CLOSER_LOOK = 5
"""How many of the best settings have their other metrics shown."""


def leaderboard_tables(sweep: SweepRecord, top: int | None = 20) -> list[Table]:
    standings = Standings.of_sweep(sweep, top) if is_repeated(sweep) else None
    tables = [_ranking(sweep, top, standings)]
    if standings:
        standings.groups = standings.groups[:_CLOSER_LOOK]
        if others := list(map(standings.on, standings.headline_metrics())):
            # Nothing is bold in a pipe or a log.
            board = overview_board(standings, others, leader="First row")
            tables.append(board_table(board, "Other metrics"))
    if shares := sweep.get("importance"):
        tables.append(_importance(shares))
    return tables


def sweep_conclusions(sweep: SweepRecord) -> list[str]:
    """Whether the best setting's lead is more than noise."""
    settings, metric = list(filter(has_rank, sweep["settings"])), sweep["metric"]
    if not settings or not metric:
        return []
    standings, folder = Standings.of_sweep(sweep), argument(short_path(sweep["dir"]))
    keys, notes = (
        [key for key in standings.keys if key not in REPEAT_KEYS],
        caveats(standings, [metric]),
    )
    if len(settings) == 1:
        return notes
    if not keys:
        return ["The settings differ only in their seed or fold, so the best is luck.", *notes]
    if keys != standings.keys:
        members = [member for group in standings.groups for member in group.members]
        pooled = Standings(keys, group_by(members, keys))
        command = f"runner compare {folder} --group-by {shlex.quote(','.join(keys))}"
        advice = f"Seeds or folds are ranked as settings here. To average over them: {command}"
        return [advice, *conclusion(pooled, pooled.on(metric)), *notes]
    if not is_repeated(sweep):
        advice = f"To add some: runner resume {folder} sweep.seeds=5"
        return [f"There are too few repeats to tell a lead from noise. {advice}", *notes]
    lines = conclusion(standings, standings.on(metric))
    standings.groups = standings.groups[:_CLOSER_LOOK]
    for tested in [name for name in standings.headline_metrics() if name.startswith("test/")][:1]:
        lines += conclusion(standings, standings.on(tested))
    return lines + notes


def value_text(value: object) -> str:
    """A parameter's value, as short as it can be and still be told from others."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def params_text(row: SettingRecord | TrialRecord) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in row["params"].items())


def status_counts(trials: Sequence[TrialRecord]) -> str:
    counts = Counter(trial["status"].replace("_", " ") for trial in trials)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def status_text(status: Status) -> Text:
    return literal(status, STATUS_STYLES.get(status, "dim"))


def param_cells(row: SettingRecord | TrialRecord, keys: Sequence[str]) -> list[Text]:
    params = row["params"]
    return [literal(value_text(params[key]) if key in params else "") for key in keys]


def _ranking(sweep: SweepRecord, top: int | None, standings: Standings | None) -> Table:
    settings, metric = ranked(sweep), str(sweep["metric"])
    keys, standing = varied_keys(settings), standings and standings.on(metric)
    table = new_table("Leaderboard", caption_justify="left")
    table.add_column("#", justify="right", style="dim")
    table.add_column("trials" if standing else "trial", justify="right")
    for key in keys:
        table.add_column(literal(key), overflow="fold", style="cyan")
    table.add_column(
        literal(metric + "\nmean ± sd" * bool(standing)), justify="right", no_wrap=True
    )
    if standing:
        table.add_column(INTERVAL, justify="right")
    table.add_column("against #1" if standing else "status", no_wrap=not standing)
    for place, setting in enumerate(settings[:top]):
        numbers, value = setting["trials"], number(setting["mean"])
        if standing and setting["spread"] is not None:
            value += f" ± {number(setting['spread'])}"
        status = setting["status"]
        if len(numbers) == 1:
            status = sweep["trials"][numbers[0]]["status"]
        counts, last = has_rank(setting), [status_text(status)]
        if standing and counts:
            found = standing.estimates[place]
            last = [
                Text(interval_text(found and found.interval)),
                Text(verdict_text(standing, place)),
            ]
        elif standing:
            last.insert(0, Text("-"))
        table.add_row(
            str(place + 1) if counts else "",
            _span(numbers),
            *param_cells(setting, keys),
            literal(value, "bold" if counts and place == 0 else ""),
            *last,
        )
    if top is not None and len(settings) > top:
        table.caption = literal(f"{len(settings) - top} more in sweep.json")
    return table


def _span(numbers: Sequence[int]) -> str:
    if len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers))


def _importance(shares: Mapping[str, float]) -> Table:
    table = new_table("Importance", show_header=False)
    table.add_column(style="cyan", overflow="fold")
    table.add_column(justify="right")
    table.add_column(min_width=_BAR)
    for key, share in shares.items():
        table.add_row(literal(key), f"{share:.0%}", "█" * round(share * _BAR))
    return table


def closing_lines(sweep: SweepRecord) -> list[Text]:
    """Every failure with its reason, and the answer. Print them unwrapped, to be copied."""
    trials = sweep["trials"]
    noun = "trial" if len(trials) == 1 else "trials"
    lines = [literal(f"{len(trials)} {noun}: {status_counts(trials) or 'none started'}.")]
    by_reason: dict[str, list[TrialRecord]] = {}
    for trial in trials:
        if trial["status"] == Status.FAILED:
            reason = trial.get("details") or trial["error"] or "No reason was recorded."
            by_reason.setdefault(reason, []).append(trial)
    for reason, failed in by_reason.items():
        for trial in failed:
            params = params_text(trial)
            label = (f"Trial {trial['number']} failed", "bold red")
            lines.append(Text.assemble(label, literal(f": {params}" if params else "")))
        lines.append(literal("\n".join(f"  {line}" for line in reason.splitlines())))
    if best := sweep["best"]:
        repeats = len(sweep["settings"][best["setting"]]["trials"])
        value = f"{sweep['metric']} {number(best['value'])}"
        value += f", the mean of {repeats} repeats" if repeats > 1 else ""
        lines.append(Text.assemble(("Best: ", "bold green"), literal(value)))
        lines += map(literal, sweep_conclusions(sweep))
        is_fold = ", one fold of that setting" if "refit" in best else ""
        lines.append(literal(f"Folder{is_fold}: {short_path(best['dir'])}"))
        lines.append(literal(f"Reproduce: {best['command']}"))
        if "refit" in best:
            folder = argument(short_path(sweep["dir"]))
            lines.append(literal(f"Refit on all folds: {best['refit']}"))
            lines.append(literal(f"Or average the folds: runner predict {folder} INPUT -o FILE"))
    return lines


def short_path(path: str | Path) -> str:
    """From the working folder, if it lies within it."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")
