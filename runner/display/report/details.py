"""What the report says about one run."""

import re
import shlex
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from runner.display.graph_folding import fold_layers
from runner.display.listing import setting_text
from runner.display.report.boards import board, cell
from runner.display.report.charts import Charts, matrix_chart
from runner.display.run_view import unless_damaged
from runner.display.text import number
from runner.results.entries import Entry, field_of

_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/]*={0,2}")
_MOST_ROWS = 500
_SPLITS = {"val": "validation", "test": "test"}


def details_of(
    run: Entry, label: str, differing: Collection[str], charts: Charts
) -> dict[str, Any]:
    matrices, tables = [], []
    for name, artefact in run.artefacts().items():
        if artefact.get("kind") == "matrix" and artefact["rows"]:
            matrices.append(matrix_chart(_title(name), artefact, charts))
        elif artefact.get("kind") == "table":
            tables.append(_table(name, artefact))
    model = None
    if graph := run.graph():
        with unless_damaged(run, "graph.json"):
            model = _model(graph)
    sections: dict[str, list[tuple[str, str, bool]]] = {}
    for key, value in run.settings.items():
        section, dot, rest = key.partition(".")
        row = (rest or key, setting_text(value), key in differing)
        sections.setdefault(section if dot else "general", []).append(row)
    return {
        "label": label,
        "status": run.status,
        "error": run.error,
        "tiles": _tiles(run, model),
        "scores": _scores(run),
        "about": _about(run),
        "matrices": matrices,
        "tables": tables,
        "model": model,
        "settings": sections,
    }


def _title(name: str) -> str:
    split, _, rest = name.partition("/")
    known = {"confusion_matrix": "Confusion matrix", "worst": "Worst-predicted examples"}
    if rest in known and split in _SPLITS:
        return f"{known[rest]}, {_SPLITS[split]}"
    return f"Data: {rest}" if split == "data" else name


def _tiles(run: Entry, model: dict[str, Any] | None) -> list[tuple[str, str, str]]:
    tiles = []
    if best := run.best:
        tiles.append((f"best {best['metric']}", number(best["value"]), f"at step {best['step']:,}"))
    for split, note in (("val", "at the last evaluation"), ("test", "with the best weights")):
        names = [name for name in run.metrics if name.startswith(f"{split}/")]
        names.sort(key=lambda name: (name.endswith("/loss"), name.endswith("/error")))
        tiles += [(name, number(run.metrics[name]), note) for name in names[:1]]
    tiles.append(("steps", f"{run.steps:,}", f"{run.epochs:,} epoch{'s' * (run.epochs != 1)}"))
    if model:
        tiles.append(("parameters", model["parameters"], f"{model['macs']} MACs a sample"))
    return tiles


def _scores(run: Entry) -> dict[str, Any]:
    """The last values: a row a metric, a column a split."""
    parts = [name.partition("/") for name in run.metrics if "/" in name]
    order = {"train": 0, "val": 1, "test": 2}
    splits = sorted(
        {split for split, _, _ in parts}, key=lambda split: (order.get(split, 3), split)
    )
    rows = []
    for name in dict.fromkeys(name for _, _, name in parts):
        values = [run.metrics.get(f"{split}/{name}") for split in splits]
        rows.append([cell(name, look="name"), *(cell(number(value), value) for value in values)])
    return board([(head, None) for head in ("metric", *splits)], rows)


def _about(run: Entry) -> list[tuple[str, str]]:
    record = run.record
    git, versions = field_of(record, "git", dict, {}), field_of(record, "versions", dict, {})
    rows = field_of(field_of(record, "data", dict), "rows", dict, {})
    resumes = field_of(record, "resumes", list, [])
    about = {
        "id": run.id,
        "started": f"{datetime.fromtimestamp(run.created):%Y-%m-%d %H:%M}",
        "overrides": shlex.join(map(str, field_of(record, "overrides", list, []))),
        "resumed": ", ".join(f"at step {number(field_of(r, 'step', int))}" for r in resumes),
        "rows": ", ".join(f"{number(count)} {split}" for split, count in rows.items() if count),
        "device": field_of(record, "device", str, ""),
        "commit": git
        and f"{str(git.get('commit'))[:12]}{', with changes' * bool(git.get('dirty'))}",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "folder": str(run.path),
    }
    return [(name, text) for name, text in about.items() if text]


def _table(name: str, artefact: Mapping[str, Any]) -> dict[str, Any]:
    rows = [[cell(_text(value), value) for value in row] for row in artefact["rows"][:_MOST_ROWS]]
    images = field_of(artefact, "images", list, [])[: len(rows)]
    images = [each if isinstance(each, str) and _PNG.fullmatch(each) else None for each in images]
    return {
        "title": _title(name),
        "board": board([(head, None) for head in artefact["columns"]], rows),
        "images": images if len(images) == len(rows) and any(images) else None,
        "more": len(artefact["rows"]) - len(rows),
    }


def _text(value: Any) -> str:
    return number(int(value) if isinstance(value, float) and value.is_integer() else value)


def _model(graph: Mapping[str, Any]) -> dict[str, Any]:
    root = fold_layers(graph, None)

    def branch(row: Any) -> dict[str, Any]:
        return {
            "label": row.label,
            "operators": ", ".join(row.operators),
            "cells": [row.output, row.calls, row.parameters_text, row.macs_text],
            "share": round(100 * row.parameters / max(1, root.parameters)),
            "children": [branch(child) for child in row.children],
        }

    return {
        "root": branch(root),
        "parameters": f"{graph['parameters']:,}",
        "trainable": f"{graph['trainable']:,}",
        "macs": root.macs_text,
        "counts": [
            (f"{graph[f'total_{kind}']:,} {kind}", list(graph[kind].items()))
            for kind in ("operators", "layers")
        ],
        "unused": [module["name"] for module in graph["unused"]],
    }
