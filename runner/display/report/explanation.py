"""The report's section on what `runner explain` stored."""

import shlex

from runner.display.explanation import boards, data_text, weights_text
from runner.display.report.charts import Charts, Context
from runner.display.text import number
from runner.results.entries import RunEntry
from runner.store.explanation import EXPLANATION_FILE, Explanation, has_named_columns

_MOST_COLUMNS, _MOST_BARS = 500, 15


def explanation_section(run: RunEntry, charts: Charts) -> Context | None:
    with run.noting_damage(EXPLANATION_FILE):
        if found := run.read_explanation():
            return _section(run, found, charts)
    return None


def explain_command(run: RunEntry) -> str | None:
    """For a run on a table, what would add the section."""
    is_ready = run.best and has_named_columns(run.path)
    return f"runner explain {shlex.quote(str(run.path))}" if is_ready else None


def _section(run: RunEntry, found: Explanation, charts: Charts) -> Context:
    tables = boards(found, _MOST_COLUMNS)
    figures = {}
    if importance := found["importance"]:
        figures["importance"] = charts.add_bars(
            "Importance", f"increase of {importance['metric']}", importance["columns"][:_MOST_BARS]
        )
    if bins := found["calibration"]:
        points = [(each["predicted"], each["observed"]) for each in bins]
        figures["calibration"] = charts.add_lines(
            tables["calibration"].title, "predicted", {"observed": points}, diagonal=True
        )
    if rows := found["thresholds"]:
        lines = {
            "precision": [(row["threshold"], row["precision"]) for row in rows],
            "recall": [(row["threshold"], row["recall"]) for row in rows],
            "f1": [(row["threshold"], row["f1"]) for row in rows],
        }
        figures["thresholds"] = charts.add_lines(tables["thresholds"].title, "threshold", lines)
    scores = ", ".join(f"{name} {number(value)}" for name, value in found["scores"].items())
    notes = list(found["notes"])
    step = run.best["step"] if found["weights"] == "best" and run.best else run.steps
    if step != found["step"]:
        notes.insert(0, "The run has trained on since. Run runner explain again.")
    return {
        "about": f"Weights: {weights_text(found)}. Data: {data_text(found)}. Scores: {scores}.",
        "notes": notes,
        "charted": [(figure, tables.pop(key).board) for key, figure in figures.items()],
        "segments": list(tables.values()),
    }
