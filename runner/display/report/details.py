"""What the report says about one run: results, artefacts, sections, model and config."""

import base64
import copy
import io
import re
import shlex
from collections.abc import Collection, Iterator
from datetime import datetime
from types import MappingProxyType
from typing import cast

from runner.common import plugins
from runner.common.artefacts import MEDIA, Artefact, Frame, Graph
from runner.common.failures import summarise
from runner.common.plugins import Extension
from runner.common.words import counted, first_few
from runner.display import sections
from runner.display.board import Board, Cell, number_cell
from runner.display.graph import Row, fold_layers
from runner.display.report.charts import Charts, Context
from runner.display.results import kept_text
from runner.display.text import number, setting_text
from runner.errors import StoreError, warn
from runner.results.entries import SHORT_DIGEST, RunEntry
from runner.results.metrics import base_name, is_of_optimizer

_BUILT_IN_SECTIONS = {"explanation": Extension("runner.display.explanation:report_section")}
_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/]*={0,2}")
_MAX_ROWS = 500
_SUMMARY = re.compile(r"baselines|profile|data/.*|(val|test)/.*(confusion_matrix|iou)")
"""The names of tables that hold no row of the data. Others can set `has_rows` to False."""
_SPLITS = {"val": "validation", "test": "test"}
_MOST_NAMES = 48
_MOST_FRAMES = 65
_FRAME_BYTES = 250_000
_MOST_CHARACTERS = 20_000
_LONGEST_SIDE = 1024


def details_of(
    run: RunEntry, label: str, differing: Collection[str], charts: Charts, room: int, rows: bool
) -> Context:
    """The template's values for one run.

    `differing` are the settings to highlight, and `room` is the byte budget of pictures and texts.
    Without `rows`, a table is shown only if it is known to hold no row of the data.
    """
    matrices, tables, media, withheld = [], [], {}, []
    for name, artefact in run.read_artefacts().items():
        if artefact.get("kind") == "matrix" and artefact["rows"]:
            matrices.append(charts.add_matrix(_title(name), artefact))
        elif artefact.get("kind") == "table" and (rows or artefact.get("has_rows") is False):
            tables.append(_table(name, artefact))
        elif artefact.get("kind") == "table" and _SUMMARY.fullmatch(name):
            tables.append(_table(name, _without_examples(artefact)))
        elif artefact.get("kind") in ("table", *MEDIA) and not rows:
            withheld.append(name)
        elif artefact.get("kind") in MEDIA and "history" in artefact:
            media[name] = artefact
    names = list(media)[:_MOST_NAMES]
    shown = [_history(run, name, media[name]["history"], room // len(names)) for name in names]
    added = list(_sections(run, rows, charts, withheld))
    model, tiles = None, _tiles(run)
    if graph := run.read_graph():
        with run.noting_damage("graph.json"):
            model = _model(graph)
            tiles.append(("parameters", f"{model['parameters']}", f"{model['macs']} MACs a sample"))
    config: dict[str, list[tuple[str, str, bool]]] = {}
    for key, value in run.settings.items():
        section, dot, rest = key.partition(".")
        row = (rest or key, setting_text(value), key in differing)
        config.setdefault(section if dot else "general", []).append(row)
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
        "sections": added,
        "tables": tables,
        "model": model,
        "settings": config,
    }


def _sections(run: RunEntry, rows: bool, charts: Charts, withheld: list[str]) -> Iterator[Context]:
    """The built-in sections and the plug-ins'. What they leave out is added to `withheld`."""
    added = plugins.extensions("report_sections")
    for name, entry in (*_BUILT_IN_SECTIONS.items(), *added.items()):
        settings, result = copy.deepcopy((run.settings, run.result))
        view = sections.ReportedRun(run.path, MappingProxyType(settings), result, rows)
        try:
            if (section := cast(sections.SectionMaker, entry.load())(view)) is not None:
                parts = [_part(part, charts) for part in section.parts]
                withheld += map(str, section.withheld)
                yield {"title": section.title, "subtitle": section.subtitle, "parts": parts}
        except StoreError as error:
            run.notes.append(" ".join(str(error).splitlines()))
        except Exception as error:
            problem = f"The report section '{name}' failed on {run.path}: {summarise(error)}"
            warn(problem)
            notice = _part(sections.Notice(problem), charts)
            yield {"title": name, "subtitle": "", "parts": [notice]}


def _part(part: sections.Part, charts: Charts) -> Context:
    """A part's template values. Converting it here makes an error cost a section, not the page."""
    match part:
        case str():
            return {"kind": "text", "text": part}
        case Board():
            return {"kind": "board", "board": part}
        case sections.Notice(text):
            return {"kind": "notice", "lines": text.split("\n")}
        case sections.Command(purpose, line):
            return {"kind": "command", "purpose": purpose, "line": line}
        case sections.Picture(image, caption):
            from runner.common.pictures import to_png

            address = _data_url(to_png(image), _FRAME_BYTES)
            return {"kind": "picture", "address": address, "caption": caption}
        case sections.BarChart(board=Board() | None):
            return {"kind": "chart", "chart": charts.add_bars(part), "board": part.board}
        case sections.LineChart(board=Board() | None):
            return {"kind": "chart", "chart": charts.add_lines(part), "board": part.board}
    kind = type(part).__name__
    raise TypeError(f"A section can't show this {kind}. See runner.display.sections.")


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
    note, values = f"with the {'best' if best else 'last'} weights", run.metrics_at_best()
    for split in ("val/", "test/"):
        names = [name for name in values if name.startswith(split)]
        names.sort(key=lambda name: (name.endswith("/loss"), name.endswith("/error")))
        tiles += [(name, number(values[name]), note) for name in names[:1]]
    return [*tiles, ("steps", f"{run.steps:,}", counted(run.epochs, "epoch"))]


def _scores(run: RunEntry) -> Board:
    """A row for each metric, and a column for each split or set, at the best weights."""
    parts, values = [], run.metrics | run.metrics_at_best()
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
        f"{v['digest'][:SHORT_DIGEST]} from step {v['step']:,}" for v in run.code_versions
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
    rows: list[list[object]] = [list(row) for row in artefact["rows"][:_MAX_ROWS]]
    heads, values = list(artefact["columns"]), artefact.get("values")
    if isinstance(values, list) and rows and len(values) == len(artefact["rows"]):
        values = [each if isinstance(each, dict) else {} for each in values]
        heads += values[0]
        for row, each in zip(rows, values, strict=False):
            row += [_verbatim_cell(str(each.get(column, ""))) for column in values[0]]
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
    """Drop a summary's text columns after the name and type, as they hold values from the data."""
    rows = table["rows"]
    places = range(len(table["columns"]))
    kept = [n for n in places if n < 2 or not any(isinstance(row[n], str) for row in rows)]
    columns = [table["columns"][n] for n in kept]
    return {"kind": "table", "columns": columns, "rows": [[row[n] for n in kept] for row in rows]}


def _verbatim_cell(text: str) -> Cell:
    """A value as the user's file spells it. A number still sorts as a number."""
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
            "cells": row.figures,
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


def _history(run: RunEntry, name: str, frames: list[Frame], room: int) -> Context:
    """The steps that a slider offers. Together they take about `room` bytes."""
    chosen: dict[int, Context] = {}
    most = min(_FRAME_BYTES, room // min(len(frames), 3))
    for place in _spread_out(len(frames)):
        frame = frames[place]
        if (artefact := run.read_frame(frame)) is None:
            continue
        with run.noting_damage(frame["file"]):
            is_text = artefact["kind"] == "text"
            content = _cut(artefact["text"], most) if is_text else _data_url(artefact["png"], most)
            caption = _cut(artefact["caption"] or "", 2000)
            room -= len(content.encode()) + len(caption)
            if chosen and (room < 0 or len(chosen) == _MOST_FRAMES):
                break
            chosen[place] = {"step": frame["step"], "caption": caption, "content": content}
    in_order = [chosen[place] for place in sorted(chosen)]
    return {"title": name, "kind": frames[0]["kind"], "frames": in_order, "total": len(frames)}


def _spread_out(count: int) -> Iterator[int]:
    """Positions in an order whose every prefix is spread out: last, first, middle, quarters..."""
    seen, parts = set[int](), 1
    while len(seen) < count:
        for place in (round(part * (count - 1) / parts) for part in range(parts, -1, -1)):
            if place not in seen:
                seen.add(place)
                yield place
        parts *= 2


def _cut(text: str, most: int) -> str:
    most = min(most, _MOST_CHARACTERS)
    rest = f"\n... and {len(text) - most:,} more characters in the run's folder"
    return text if len(text) <= most else text[:most] + rest


def _data_url(png: bytes, most: int) -> str:
    """A data URL of the PNG, or of a smaller JPEG if the PNG would take over `most` bytes."""
    from PIL import Image

    content, kind, side = png, "png", _LONGEST_SIDE
    while len(content) * 4 / 3 > most and side >= 32:
        try:
            picture = Image.open(io.BytesIO(png)).convert("RGBA")
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError from error
        picture.thumbnail((side, side))
        on_white, file = Image.new("RGB", picture.size, "white"), io.BytesIO()
        on_white.paste(picture, mask=picture)
        on_white.save(file, "JPEG", quality=85)
        content, kind, side = file.getvalue(), "jpeg", max(picture.size) * 2 // 3
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
