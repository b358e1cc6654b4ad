"""Finds the training file's columns in another file."""

from collections import Counter

from runner.data.table.names import count, fold, show, show_all
from runner.data.table.sources.base import Source
from runner.errors import DataError, closest


def match_columns(source: Source, wanted: list[str], header: list[str]) -> list[str]:
    """The file's own name for each wanted column. `header` is all of the training file's."""
    own = {fold(name): name for name in source.names} | {name: name for name in source.names}
    taken = set(header) - set(wanted)
    found = {name: own.get(name) or own.get(fold(name)) for name in wanted}
    shared = Counter(found.values())
    absent = [
        name
        for name, match in found.items()
        # `a` does not stand in for `A` if the training file had both.
        if match is None or (match != name and (match in taken or shared[match] > 1))
    ]
    if absent and (not source.sparse or len(absent) == len(wanted)):
        near = closest(absent[0], sorted(set(source.names) - set(shared) - taken))
        hint = f"Is {show(near)} meant? Rename it." if near else f"It has {show_all(source.names)}."
        raise DataError(
            f"{source.path} lacks {show_all(absent)}, which the model was trained on. {hint}"
        )
    if absent:
        source.notes.append(f"The first rows lack {show_all(absent)}, which counts as missing.")
    return [match or name for name, match in (found | dict.fromkeys(absent)).items()]


def name_by_position(source: Source, header: list[str], targets: list[str]) -> None:
    """Without a header, a file has the training file's columns, or those but the targets."""
    for names in (header, [name for name in header if name not in targets]):
        if len(names) == len(source.names):
            source.names = list(names)
            return
    raise DataError(
        f"{source.path} has no header and {count(len(source.names), 'column')}, but the "
        f"training file had {len(header)}."
    )
