"""Infers each column's type, unless data.numeric, categorical, date or text declares it."""

import re
from collections.abc import Callable

import numpy as np

from runner.data.frames.arrow import Strings
from runner.data.frames.dates import read_date
from runner.data.frames.frame import Frame
from runner.data.frames.names import show, show_all
from runner.data.frames.numbers import MISSING, looks_numeric
from runner.domains.tables.reader.encoders import split_words
from runner.domains.tables.reader.options import ColumnType
from runner.domains.tables.reader.roles import Roles
from runner.errors import DataError

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|key|row|#|column 1|unnamed: 0"
    r"|row[\W_]?(id|number|num|no)|__index_level_0__)|.*[a-z](Id|ID)"
)
_FEW_WORDS = 5


def column_types(
    frame: Frame, roles: Roles, max_categories: int, takes_names: bool
) -> dict[str, ColumnType]:
    """The declared or inferred type of each column that has no other role."""
    return {
        name: roles.types.get(name) or _infer_type(frame, name, max_categories, takes_names)
        for name in frame.source.names
        if roles.of(name) is None
    }


def _infer_type(frame: Frame, name: str, max_categories: int, takes_names: bool) -> ColumnType:
    """The type of an encoder, or "id" or "empty" for a column that makes no features.

    With `takes_names`, short texts that recur, as the names of places do, are categories.
    """
    adding = frame.source.adding
    if name in frame.source.lists:
        raise DataError(
            f"{frame.source.path}: column {show(name)} holds lists. Give each item its own column, "
            f"read them as words with {adding('text', name)}, or set {adding('drop', name)}."
        )
    column = frame.columns[name]
    if isinstance(column, np.ndarray):
        return _type_of_numbers(name, column)
    filled = column[~column.blank()].compact()
    if not len(filled):
        return "empty"
    sample = filled[:: 1 + len(filled) // 1000]
    texts = [text for text in sample.to_arrow().to_pylist() if text.lower() not in MISSING]
    is_code = all(map(str.isdecimal, texts)) and any(re.match(r"0\d", text) for text in texts)
    mostly_numbers = not is_code and 2 * sum(map(looks_numeric, texts)) >= len(texts)
    if mostly_numbers and _is_numeric(frame, name, filled):
        frame.columns[name] = values = frame.numbers(name)
        return _type_of_numbers(name, values)
    dated = sum(bool(read_date(text)) for text in texts)
    if 2 * dated > len(texts) and len(texts) - dated <= max(2, len(texts) / 10):
        return "date"
    kind = _type_of_words(name, column, filled, sample, max_categories, takes_names)
    if not is_code:
        _check_stray_words(frame, name, set(texts), looks_numeric, "numbers")
        if dated:
            _check_stray_words(frame, name, set(texts), read_date, "dates")
    return kind


def _check_stray_words(
    frame: Frame, name: str, texts: set[str], fits: Callable[[str], object], what: str
) -> None:
    """Many different numbers or dates beside a few words are no categories. Codes may be."""
    words = sorted(text for text in texts if not fits(text))
    others = texts.difference(words)
    if not words or len(others) <= 10 or len(others) <= len(words):
        return
    are_amounts = what == "dates" or 2 * sum(bool(re.search(r"\d[.,]\d", t)) for t in others) > len(
        others
    )
    if len(words) > _FEW_WORDS and not are_amounts:
        return
    source, cells = frame.source, frame.strings(name)
    row = np.argmax(cells.codes == cells.values.to_pylist().index(words[0]))
    source.fail(
        "stray_words",
        f"Column {show(name)} has {what}, but also {show_all(words, 3)} "
        f"({source.place(frame.lines[row])}). If that means no value, set "
        f"{source.adding('missing', *words[:_FEW_WORDS])}. For a column of categories, set "
        f"{source.adding('categorical', name)}.",
    )


def _is_numeric(frame: Frame, name: str, filled: Strings) -> bool:
    """Whether a column with many numbers is numeric. A few cells that aren't are mistakes."""
    adding = frame.source.adding
    _, bad = frame.try_numbers(name)
    if not bad.any():
        return True
    few_values = len(filled.values) <= min(10, len(filled) / 5)  # Such as 0, 1, 2 and 3+.
    if bad.sum() <= (1 if few_values else max(2, len(filled) / 10)):
        frame.numbers(name, f"For a column of categories, set {adding('categorical', name)}.")
    frame.conventions.units.pop(name, None)
    return False


def _type_of_numbers(name: str, values: np.ndarray) -> ColumnType:
    if np.isnan(values[0]) and np.isnan(values).all():
        return "empty"
    head = values[:100]
    if _ID_NAME.fullmatch(name) and (head > 2**53).all():
        return "id"  # Too long for a float to tell one from the next.
    differ = (
        len(values) > 2 and (head == np.round(head)).all() and len(np.unique(head)) == len(head)
    )
    is_id = differ and _ID_NAME.fullmatch(name) and len(np.unique(values)) >= 0.95 * len(values)
    return "id" if is_id else "numeric"


def _type_of_words(
    name: str,
    column: Strings,
    filled: Strings,
    sample: Strings,
    max_categories: int,
    takes_names: bool,
) -> ColumnType:
    """`filled` has the column's cells that have a value, and `sample` some of those."""
    distinct = len(filled.values)
    share = distinct / len(filled)
    if share >= 0.95 and distinct > 2 and _ID_NAME.fullmatch(name):
        return "id"
    cells = sample.to_arrow()
    # Parts of a code such as AB-12-X are no words, but characters of a script without spaces are.
    texts = cells.to_pylist()
    spaced = 2 * sum(" " in t or max(t) > "\u2e7f" for t in texts) >= len(texts)
    words = len(split_words(cells)[0]) / len(sample) if spaced else 1
    if takes_names and words < 5 and share <= 0.2:
        return "categorical"
    if words >= 2.5 and (distinct > max_categories or (share > 0.5 and distinct >= 10)):
        return "text"
    if words >= 5 and share > 0.5:
        return "text"
    if share >= 0.95 and distinct >= 20:
        return "text" if spaced else "id" if 2 * len(filled) > len(column) else "categorical"
    return "categorical"
