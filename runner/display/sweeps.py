"""A sweep's leaderboard, from the content of sweep.json."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from runner.common.status import Status
from runner.display.results import STATUS_STYLES
from runner.display.tables import new_table
from runner.display.text import literal, number
from runner.results.ranking import has_rank, ranked, varied_keys
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord

_BAR = 20


def leaderboard_tables(sweep: SweepRecord, top: int | None = 20) -> list[Table]:
    tables = [_ranking(sweep, top)]
    if shares := sweep.get("importance"):
        tables.append(_importance(shares))
    return tables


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


def _ranking(sweep: SweepRecord, top: int | None) -> Table:
    settings = ranked(sweep)
    keys = varied_keys(settings)
    repeated = any(len(setting["trials"]) > 1 for setting in settings)
    table = new_table("Leaderboard", caption_justify="left")
    table.add_column("#", justify="right", style="dim")
    table.add_column("trials" if repeated else "trial", justify="right")
    for key in keys:
        table.add_column(literal(key), overflow="fold", style="cyan")
    metric = f"{sweep['metric']} (mean ± sd)" if repeated else sweep["metric"]
    table.add_column(literal(metric), justify="right", no_wrap=True)
    table.add_column("status", no_wrap=True)
    for place, setting in enumerate(settings[:top], 1):
        numbers, value = setting["trials"], number(setting["mean"])
        if repeated and setting["spread"] is not None:
            value += f" ± {number(setting['spread'])}"
        status = setting["status"]
        if len(numbers) == 1:
            status = sweep["trials"][numbers[0]]["status"]
        counts = has_rank(setting)
        table.add_row(
            str(place) if counts else "",
            _span(numbers),
            *param_cells(setting, keys),
            literal(value, "bold" if counts and place == 1 else ""),
            status_text(status),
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
        lines.append(literal(f"Folder: {short_path(best['dir'])}"))
        lines.append(literal(f"Reproduce: {best['command']}"))
    return lines


def short_path(path: str | Path) -> str:
    """From the working folder, if it lies within it."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")
