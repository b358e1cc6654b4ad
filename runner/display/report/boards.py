"""The report's leaderboards, as heads and cells that the page can sort."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.display.listing import setting_text
from runner.display.plots import mirrors_accuracy
from runner.display.report.charts import Charts, parameter_chart
from runner.display.sweeps import status_counts, value_text
from runner.display.text import duration, number
from runner.results.compare import differing_settings, keys_of, scores_of
from runner.results.entries import Entry, finite
from runner.results.ranking import ranked, varied_keys


def cell(text: str, value: Any = None, look: str = "") -> dict[str, Any]:
    """`value` is the number to sort by, where there is one."""
    return {"text": text, "value": finite(value), "look": look}


def _status(status: str) -> dict[str, Any]:
    return cell(status, look="status")


def runs_board(runs: Sequence[Entry], labels: Sequence[str]) -> dict[str, Any]:
    settings = differing_settings(runs, brief=True)
    keys, scores = keys_of(settings), scores_of(runs)
    names = [score["name"] for score in scores]
    scores = [score for score in scores if not mirrors_accuracy(score["name"], names)]
    # What matters most comes before the settings, which may take up the rest of the width.
    leads = [score for score in scores if score["name"].startswith("best ")]
    for split in ("val/", "test/"):
        own = [score for score in scores if score["name"].startswith(split)]
        leads += [score for score in own if not score["name"].endswith("/loss")][:1]
    lasts = [score for score in scores if score not in leads]
    rows = []
    for place, (run, label) in enumerate(zip(runs, labels, strict=True)):
        values = settings[place]
        row = [cell(label, look="name"), _status(run.status), *_scores(leads, place)]
        row += [
            cell(setting_text(values[key], 6) if key in values else "-", values.get(key), "setting")
            for key in keys
        ]
        rows.append([*row, *_scores(lasts, place), cell(number(run.steps), run.steps)])
    heads = [
        ("run", None),
        ("status", None),
        *((score["name"], score["mode"]) for score in leads),
        *((key, None) for key in keys),
        *((score["name"], score["mode"]) for score in lasts),
        ("steps", None),
    ]
    return board(heads, rows)


def _scores(scores: list[dict[str, Any]], place: int) -> list[dict[str, Any]]:
    return [
        cell(number(s["values"][place]), s["values"][place], "best" if place in s["best"] else "")
        for s in scores
    ]


def board(heads: Sequence[tuple[Any, str | None]], rows: list[list[Any]]) -> dict[str, Any]:
    """A head is a name, and whether min or max is better. Columns of numbers go to the right."""
    numeric = [
        all(row[at]["value"] is not None or row[at]["text"] in ("", "-") for row in rows)
        for at in range(len(heads))
    ]
    return {"heads": heads, "rows": rows, "numeric": numeric}


def sweep_section(entry: Entry, sweep: Mapping[str, Any], charts: Charts) -> dict[str, Any]:
    settings, trials, best = ranked(sweep), sweep["trials"], sweep["best"]
    keys = varied_keys(settings)
    repeated = any(len(setting["trials"]) > 1 for setting in settings)
    rows, points = [], []
    for place, setting in enumerate(settings, 1):
        own = [trials[at] for at in setting["trials"]]
        params, mean = setting["params"], setting["mean"]
        counts = setting["status"] == "finished" and mean is not None
        numbers = ", ".join(map(str, setting["trials"]))
        seconds = sum(trial.get("seconds") or 0 for trial in own)
        steps = max(trial.get("steps") or 0 for trial in own)
        rows.append(
            [
                cell(str(place), place) if counts else cell("-"),
                cell(numbers, setting["trials"][0]),
                *(
                    cell(value_text(params.get(key, "-")), params.get(key), "setting")
                    for key in keys
                ),
                cell(number(mean), mean, "best" if counts and place == 1 else ""),
                *([cell(number(setting["spread"]), setting["spread"])] if repeated else []),
                _status(str(own[0]["status"] if len(own) == 1 else setting["status"])),
                cell(number(steps), steps),
                cell(duration(seconds) if seconds >= 60 else f"{seconds:.1f} s", seconds),
            ]
        )
        if mean is not None:
            role = "cut" if not counts else "best" if place == 1 else "whole"
            about = ", ".join(f"{key}={value_text(value)}" for key, value in params.items())
            points.append(
                {"params": params, "y": mean, "role": role, "label": f"trial {numbers}: {about}"}
            )
    heads = [
        ("rank", None),
        ("trials" if repeated else "trial", None),
        *((key, None) for key in keys),
        (f"{sweep['metric']}{' (mean)' if repeated else ''}", sweep["mode"]),
        *([("sd", None)] if repeated else []),
        *((name, None) for name in ("status", "steps", "time")),
    ]
    shares = sweep.get("importance") or {}
    scatters = []
    for key in sorted(keys, key=lambda key: -shares.get(key, 0)):
        if having := [p | {"x": p["params"][key]} for p in points if key in p["params"]]:
            chart = parameter_chart(key, sweep["metric"], having, charts)
            scatters.append(
                chart | {"note": f"importance {shares[key]:.0%}" if key in shares else ""}
            )
    tiles = [("trials", f"{len(trials):,}", status_counts(trials))]
    if best:
        tiles.insert(
            0, (f"best {sweep['metric']}", number(best["value"]), f"trial {best['trial']}")
        )
        tiles += [
            (key, value_text(value), "in the best trial") for key, value in best["params"].items()
        ]
    return {
        "name": entry.name,
        "status": entry.status,
        "metric": sweep["metric"],
        "tiles": tiles,
        "command": best["command"] if best else None,
        "board": board(heads, rows),
        "charts": scatters,
        "any_cut": any(point["role"] == "cut" for point in points),
        "failures": [(t["number"], t["error"] or "") for t in trials if t["status"] == "failed"],
    }
