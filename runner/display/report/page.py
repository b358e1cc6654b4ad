"""Puts the report's parts, scripts and styles together."""

import base64
import hashlib
import json
from datetime import datetime
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runner.common.files.atomic import strict
from runner.common.secrets import Secrets, is_secret
from runner.display.report.boards import runs_board, standings_section, sweep_section
from runner.display.report.charts import Charts
from runner.display.report.details import details_of
from runner.display.report.media import REPORT_BYTES
from runner.display.text import number, printable
from runner.results.overview import Overview
from runner.version import __version__

MARK = '<meta name="generator" content="runner report">'
"""By this a report is known as ours."""


def render_report(overview: Overview, title: str | None = None, rows: bool = False) -> str:
    """With `rows`, it includes what may be from the user's files."""
    runs, featured, labels, charts = overview.runs, overview.featured, overview.labels, Charts()
    best_step = runs[0].best["step"] if len(runs) == 1 and runs[0].best else None
    curves = charts.add_curves(overview.curves, featured[0].monitored, best_step) if runs else []
    sweeps = []
    for sweep in overview.sweeps:
        if record := sweep.current_record():
            with sweep.noting_damage("sweep.json"):
                sweeps.append(sweep_section(sweep, record, charts))
    differing, room = overview.differing_keys, REPORT_BYTES // max(1, len(featured))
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
        board=overview.leaders and runs_board(overview.leaders, labels),
        differences=overview.provenance.warnings,
        choices=overview.choices,
        standings=overview.standings and standings_section(overview.standings),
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


def _asset(name: str) -> str:
    return (files("runner.display.report") / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """The page's policy lets these scripts run, and no others."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
