"""What the report says about one run."""

import re
import shlex
from collections.abc import Collection
from datetime import datetime

from runner.common.artefacts import MEDIA, Artefact
from runner.common.graph_record import Graph
from runner.common.words import counted, first_few
from runner.display.board import Board, Cell, number_cell
from runner.display.graph_folding import Row, fold_layers
from runner.display.report.charts import Charts, Context
from runner.display.report.explanation import explain_command, explanation_section
from runner.display.report.media import histories
from runner.display.results import kept_text
from runner.display.text import cell_text, number, setting_text
from runner.results.entries import RunEntry
from runner.results.measures import at_best
from runner.results.metric_names import base_name, is_of_optimizer

_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/]*={0,2}")
_MAX_ROWS = 500
_SUMMARY = re.compile(r"baselines|profile|data/.*|(val|test)/.*(confusion_matrix|iou)")
_SPLITS = {"val": "validation", "test": "test"}


def details_of(
    run: RunEntry, label: str, differing: Collection[str], charts: Charts, room: int, rows: bool
) -> Context:
    """`differing` are the settings to mark, and `room` is the bytes for pictures and texts.

    Without `rows`, only those tables are shown that are known to hold no row of the data.
    """
    matrices, tables, media, withheld = [], [], {}, []
    for name, artefact in run.read_artefacts().items():
        if artefact.get("kind") == "matrix" and artefact["rows"]:
            matrices.append(charts.add_matrix(_title(name), artefact))
        elif artefact.get("kind") in ("table", *MEDIA) and not rows:
            if artefact["kind"] == "table" and _SUMMARY.fullmatch(name):
                tables.append(_table(name, _without_examples(artefact)))
            else:
                withheld.append(name)
        elif artefact.get("kind") == "table":
            tables.append(_table(name, artefact))
        elif artefact.get("kind") in MEDIA and "history" in artefact:
            media[name] = artefact
    shown = histories(run, media, room)
    explanation = explanation_section(run, charts)
    if explanation and explanation["segments"] and not rows:
        withheld.append("errors by segment")
        explanation["segments"] = []
    model, tiles = None, _tiles(run)
    if graph := run.read_graph():
        with run.noting_damage("graph.json"):
            model = _model(graph)
            tiles.append(("parameters", f"{model['parameters']}", f"{model['macs']} MACs a sample"))
    sections: dict[str, list[tuple[str, str, bool]]] = {}
    for key, value in run.settings.items():
        section, dot, rest = key.partition(".")
        row = (rest or key, setting_text(value), key in differing)
        sections.setdefault(section if dot else "general", []).append(row)
    return {
        "label": label,
        "entry": run,
        "tiles": tiles,
        "scores": _scores(run),
        "about": _about(run),
        "media": [each for each in shown if each["frames"]],
        "more_media": len(media) - len(shown),
        "matrices": matrices,
        "withheld": first_few(withheld, 8),
        "explanation": explanation,
        "explain_command": explain_command(run),
        "tables": tables,
        "model": model,
        "settings": sections,
    }


def _title(name: str) -> str:
    split, _, rest = name.partition("/")
    which_set, _, last = rest.rpartition("/")
    known = {"confusion_matrix": "Confusion matrix", "worst": "Worst-predicted examples"}
    if last in known and split in _SPLITS:
        return f"{known[last]}, {_SPLITS[split]}" + (f" ({which_set})" if which_set else "")
    return f"Data: {rest}" if split == "data" else name


def _tiles(run: RunEntry) -> list[tuple[str, str, str]]:
    """The headline figures, each as its name, value and note."""
    tiles = []
    if best := run.best:
        tiles.append((f"best {best['metric']}", number(best["value"]), f"at step {best['step']:,}"))
    elif "train/loss" in run.metrics:
        tiles.append(("train/loss", number(run.metrics["train/loss"]), "at the end"))
    note, values = f"with the {'best' if best else 'last'} weights", at_best(run)
    for split in ("val/", "test/"):
        names = [name for name in values if name.startswith(split)]
        names.sort(key=lambda name: (name.endswith("/loss"), name.endswith("/error")))
        tiles += [(name, number(values[name]), note) for name in names[:1]]
    return [*tiles, ("steps", f"{run.steps:,}", counted(run.epochs, "epoch"))]


def _scores(run: RunEntry) -> Board:
    """A row for each metric, and a column for each split or set, at the best weights."""
    parts, values = [], run.metrics | at_best(run)
    for name in (name for name in values if "/" in name and not is_of_optimizer(name)):
        base = base_name(name, run.metrics)
        base = name.partition("/")[2] if base == name else base
        parts.append((name.removesuffix(f"/{base}"), base))
    order = {"train": 0, "val": 1, "test": 2}
    splits = sorted(dict(parts), key=lambda s: order.get(s.partition("/")[0], 3))
    rows = [
        [Cell(name, style="name"), *(number_cell(values.get(f"{s}/{name}")) for s in splits)]
        for name in dict.fromkeys(name for _, name in parts)
    ]
    return Board(["metric", *(f"{s} (last)" if s == "train" else s for s in splits)], rows)


def _about(run: RunEntry) -> dict[str, str]:
    about = {"id": run.id, "started": f"{datetime.fromtimestamp(run.created):%Y-%m-%d %H:%M}"}
    about |= {"tags": ", ".join(run.tags), "note": run.note, "allowed": ", ".join(run.allowed)}
    about["code"] = ", ".join(
        f"{v['digest'][:8]} from step {v['step']:,}" for v in run.code_versions
    )
    about["overrides"] = shlex.join(run.overrides)
    about |= {f"weights {n}": kept_text(kept) for n, kept in enumerate(run.best_weights, 1)}
    with run.noting_damage("run.json"):
        record = run.record
        rows = data["rows"] if (data := record.get("data")) else {}
        about["resumed"] = ", ".join(f"at step {r['step']:,}" for r in record.get("resumes", []))
        about["rows"] = ", ".join(f"{count:,} {split}" for split, count in rows.items() if count)
        about["device"] = record.get("device", "")
        if git := record.get("git"):
            about["commit"] = git["commit"][:12] + (", with changes" if git["dirty"] else "")
        about["versions"] = ", ".join(f"{k} {v}" for k, v in record.get("versions", {}).items())
    return {name: text for name, text in about.items() if text} | {"folder": str(run.path)}


def _table(name: str, artefact: Artefact) -> Context:
    rows = [
        [Cell(cell_text(value), value) for value in row] for row in artefact["rows"][:_MAX_ROWS]
    ]
    heads, values = list(artefact["columns"]), artefact.get("values")
    if isinstance(values, list) and rows and len(values) == len(artefact["rows"]):
        values = [each if isinstance(each, dict) else {} for each in values]
        heads += values[0]
        for row, each in zip(rows, values, strict=False):
            row += [_own_cell(str(each.get(column, ""))) for column in values[0]]
    stored = artefact.get("images")
    stored = stored[: len(rows)] if isinstance(stored, list) else []
    images = [each if isinstance(each, str) and _PNG.fullmatch(each) else None for each in stored]
    return {
        "title": _title(name),
        "board": Board(heads, rows),
        "images": images if len(images) == len(rows) and any(images) else None,
        "more": len(artefact["rows"]) - len(rows),
    }


def _without_examples(table: Artefact) -> Artefact:
    """After a name and a type, a column of text in a summary has values from the data."""
    rows = table["rows"]
    places = range(len(table["columns"]))
    kept = [n for n in places if n < 2 or not any(isinstance(row[n], str) for row in rows)]
    columns = [table["columns"][n] for n in kept]
    return {"kind": "table", "columns": columns, "rows": [[row[n] for n in kept] for row in rows]}


def _own_cell(text: str) -> Cell:
    """As the user's file spells it. A number still sorts as one."""
    try:
        return Cell(text, float(text))
    except ValueError:
        return Cell(text)


def _model(graph: Graph) -> Context:
    root = fold_layers(graph, None)

    def branch(row: Row) -> Context:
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
            (f"{graph['total_operators']:,} operators", list(graph["operators"].items())),
            (f"{graph['total_layers']:,} layers", list(graph["layers"].items())),
        ],
        "unused": [module["name"] for module in graph["unused"]],
    }
