"""What tells runs apart: their labels, the settings that differ, and which value is best."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from runner.results.entries import Entry, field_of

_OPTIONS = ("experiment", "model", "data", "task", "optimizer", "scheduler", "evaluators")
# These say where a run was put and how it was launched, or follow from other settings.
_INCIDENTAL = ("run", "sweep", "launcher", "facts", "loggers")


def labels_of(entries: Sequence[Entry]) -> list[str]:
    """The shortest names that the user would know them by, no two alike."""
    labels = list(map(label_of, entries))
    for longer in ("{label} {entry.id}", "{entry.path}"):
        counts = Counter(labels)
        labels = [
            longer.format(label=label, entry=entry).strip() if counts[label] > 1 else label
            for entry, label in zip(entries, labels, strict=True)
        ]
    return labels


def label_of(entry: Entry) -> str:
    folder = entry.path.name or entry.path.absolute().name
    if folder.isdecimal() and (entry.path.parent / "sweep.json").exists():
        return f"trial {int(folder)}"
    user_chose_folder = not (entry.id and entry.id in folder)
    return folder if user_chose_folder and not entry.settings.get("run.name") else entry.name


def options_of(entry: Entry) -> dict[str, Any]:
    """The option chosen in each group, as one would type it."""
    choices = field_of(entry.record, "choices", dict, {})
    return {group: choices[group] for group in _OPTIONS if choices.get(group) is not None}


def differing_settings(entries: Sequence[Entry], brief: bool = False) -> list[dict[str, Any]]:
    """For each run, its values of the keys on which the runs disagree.

    `model=cnn` stands for the values that only that option has, unless a run changed them. With
    `brief` it also stands for those that other options have too, such as optimizer.lr.
    """
    options = [options_of(entry) for entry in entries]
    known = [number for number, entry in enumerate(entries) if entry.settings]
    keys = _disagreements([options[number] for number in known])
    peers: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for group in keys:
        for number in known:
            peers[group, str(options[number].get(group))].append(entries[number].settings)
    within = {
        key
        for (group, _), rows in peers.items()
        for key in _disagreements(rows)
        if key.partition(".")[0] == group
    }
    groups = set(keys)
    typed = {key for entry in entries for key in _overridden(entry)}
    if brief:
        keys = [key for key in keys if key in typed or not _follows(key, options)]
    derived = {key for entry in entries for key in _derived(entry)} - typed
    for key in _disagreements([entries[number].settings for number in known]):
        section, _, rest = key.partition(".")
        if section in _INCIDENTAL or any(f"{key}.".startswith(f"{each}.") for each in derived):
            continue
        if section not in groups or key in within or (rest and key in typed):
            keys.append(key)
        elif rest and not brief and not key.endswith("._target_"):
            having = [{key: e.settings[key]} for e in entries if key in e.settings]
            keys += _disagreements(having)
    merged = (entry.settings | chosen for entry, chosen in zip(entries, options, strict=True))
    return [{key: values[key] for key in keys if key in values} for values in merged]


def _follows(group: str, options: list[dict[str, Any]]) -> bool:
    """Whether the choice in this group is only what each run's data brought with it."""
    if group not in ("task", "evaluators"):
        return False
    leads = ("experiment", "data") if group == "task" else ("experiment", "data", "task")
    pairs = {(str([row.get(lead) for lead in leads]), str(row.get(group))) for row in options}
    return len(pairs) == len({lead for lead, _ in pairs})


def _disagreements(rows: list[dict[str, Any]]) -> list[str]:
    """A key that is absent agrees with one that is null."""
    every: dict[str, Any] = {}
    for row in rows:
        every.update(row)
    agreed, values = every, list(every.values())
    for row in rows:
        if list(map(row.get, agreed)) != values:
            agreed = {key: value for key, value in agreed.items() if row.get(key) == value}
            values = list(agreed.values())
    return [key for key in every if key not in agreed]


def _overridden(entry: Entry) -> list[str]:
    words = field_of(entry.record, "overrides", list, [])
    return [str(word).partition("=")[0].lstrip("+~") for word in words]


def _derived(entry: Entry) -> list[str]:
    """Keys such as model.features, which the data decides, and the data's copy of `split`."""
    return [
        ".".join(map(str, field_of(reference, "key", list, [])))
        for reference in field_of(entry.record, "references", list, [])
        if field_of(reference, "expression", str, "").startswith(("${facts.", "${split"))
    ]


def keys_of(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Every key, with those of one section together."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    return sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))


def scores_of(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A row a metric: its `name`, each run's value, and the positions of the `best` ones."""
    rows = []
    for metric in dict.fromkeys(entry.best["metric"] for entry in entries if entry.best):
        bests = [entry.best or {} for entry in entries]
        values = [best["value"] if best.get("metric") == metric else None for best in bests]
        rows.append(_scored(f"best {metric}", metric, values, entries))
    order = {"val": 0, "test": 1, "train": 2}
    names = dict.fromkeys(name for entry in entries for name in entry.metrics if name != "lr")
    for name in sorted(names, key=lambda name: order.get(name.partition("/")[0], 3)):
        rows.append(_scored(name, name, [entry.metrics.get(name) for entry in entries], entries))
    return rows


def _scored(name: str, metric: str, values: list[Any], entries: Sequence[Entry]) -> dict[str, Any]:
    directions = {entry.direction(metric) for entry in entries} - {None}
    mode = directions.pop() if len(directions) == 1 else None
    defined = [value for value in values if value is not None]
    best = []
    if mode and len(defined) > 1:
        top = max(defined) if mode == "max" else min(defined)
        best = [position for position, value in enumerate(values) if value == top]
    return {"name": name, "mode": mode, "values": values, "best": best}
